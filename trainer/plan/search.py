"""The largest micro-batch that fits, from few trials: a peak grows about in line with the samples."""

from collections.abc import Callable

from .ledger import Memory

MOST_SAMPLES = 1 << 16
_MOST_TRIALS = 8


def largest_fitting(peak_at: Callable[[int], Memory], first: int, budget: int) -> int:
    """The most samples whose `peak_at` is within `budget`, to 1%, or 0. The search starts at `first`."""
    fits, too_many, samples = 0, MOST_SAMPLES + 1, first
    totals: dict[int, int] = {}
    for number in range(1, MOST_SAMPLES):
        peak = peak_at(samples)
        earlier = next(reversed(totals), None)
        totals[samples] = peak.total
        fits, too_many = (samples, too_many) if peak.total <= budget else (fits, samples)
        if too_many - fits <= max(1, fits // 100):
            break
        slope = peak.activations / samples if earlier is None else (peak.total - totals[earlier]) / (samples - earlier)
        if slope > 0 and number < _MOST_TRIALS:
            guess = samples + int((budget - peak.total) // slope)
        elif too_many > MOST_SAMPLES:
            guess = 8 * samples
        else:  # bisect: the peak may not depend on the samples, as in the optimiser's step
            guess = (fits + too_many) // 2 if fits else 1
        samples = min(max(guess, fits + max(1, fits // 100)), too_many - 1)
    return fits
