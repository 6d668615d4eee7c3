"""`Trainer(exact_noise=True)`: noise that depends on a sample's place in its update, and not on how that is cut up.

exact.py        ties it to a run: the context of each pass, and when to probe
places.py       the keys of an update, and its samples' places
mode.py         catches torch's random functions
dropout.py      dropout, rewritten over keyed bits; distributions.py has the other random functions
draws.py        gives each draw of a pass its key
sites.py        where in the code a draw is made
layouts.py      which axis of a draw holds the samples
probe.py        a small trial pass that finds that axis
prober.py       runs the probes and, with iterators.py, undoes their side effects
watcher.py      finds the draws that mode.py does not catch
bits.py         from keys to random bits, and from those to distributions
ops.py          a draw as an operator, for compiled steps
"""
