"""Notebooks, in a real kernel."""

import os
import re
import signal
import threading

import nbformat
from kit import TESTS, notes, wait_for
from nbclient import NotebookClient

NOTEBOOKS = TESTS.parent / "examples" / "notebooks"

SETUP = f"""
import sys, time
sys.path.insert(0, {str(TESTS)!r})
from kit import *

class Mine(Regression):
    pause = 0
    def training_step(self, batch, batch_idx):
        if self.pause:
            note("steps", [KERNEL, batch_idx])
            time.sleep(self.pause * (1 + self.global_rank))
        return self.loss(batch)
    def on_predict_end(self):
        print("predicted on rank", self.global_rank, SCALE)

KERNEL, SCALE = os.getpid(), 1
torch.set_num_threads(2)
torch.ones(400, 400) @ torch.ones(400, 400)
"""
EVERY_STRATEGY = """
for strategy in STRATEGIES:
    model, own = Mine(), trainer(strategy)
    expected = plain(model, loader(16, 8), epochs=2)
    own.fit(model, loader(16, 8))
    own.predict(model, loader(16, 8))
    own.max_epochs = 2
    own.fit(model, loader(16, 8))
    assert_same(model, expected)
SCALE = 2
model.on_predict_end()
"""
INTERRUPTED = """
model, own = Mine(), trainer(2)
start, model.pause = copy.deepcopy(model), 0.1
own.fit(model, loader(4000, 4))
"""
AFTERWARDS = """
assert 0 < own.global_step < 1000
assert_same(model, plain(start, list(loader(4000, 4))[: own.global_step]))
print("trained")
model.pause = 600
trainer(2, hang_timeout=1).fit(model, loader())
"""


def execute(notebook, **options):
    return NotebookClient(notebook, timeout=200, kernel_name="python3", **options).execute().cells


def text_of(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


def shown(cells):
    return [output.data for cell in cells for output in cell.outputs if "data" in output]


def test_the_shipped_notebooks_run():
    """In one kernel, to save its imports. The second starts with no variables of the first."""
    first, second = (nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4).cells for name in ("first_model", "constrained_vae"))
    for number, cell in enumerate(cells := [*first, nbformat.v4.new_code_cell("%reset -f"), *second]):
        cell.id = str(number)
    cells = execute(nbformat.v4.new_notebook(cells=cells))
    first, second = ([c for c in own if c.cell_type == "code"] for own in (cells[: len(first)], cells[-len(second) :]))
    for own in (first, second):
        assert sum("image/png" in data for data in shown(own)) == 1
    bars = [data["text/plain"] for data in shown(first) if "<progress" in data.get("text/html", "")]
    assert [bar.split(",")[0] for bar in bars] == ["epoch 4/4", "epoch 12/12", "predict"]  # each updated in place
    assert float(re.search(r"accuracy (\S+)", text_of(first[-1]))[1]) > 0.93
    assert "constraint rate <= 5: met" in text_of(second[1])


def test_every_strategy_an_interrupt_and_a_hang_leave_the_kernel_alive():
    def interrupt():
        wait_for(lambda: len(notes("steps")) > 4, seconds=200)
        os.kill(notes("steps")[0][0], signal.SIGINT)

    (interrupter := threading.Thread(target=interrupt, daemon=True)).start()
    sources = [SETUP, EVERY_STRATEGY, INTERRUPTED, AFTERWARDS, "print('alive')"]
    cells = execute(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), allow_errors=True)
    interrupter.join()
    errors = [[output.ename for output in cell.outputs if output.output_type == "error"] for cell in cells]
    assert errors == [[], [], ["KeyboardInterrupt"], ["HangError"], []], cells
    assert "[rank 1] predicted on rank 1 1" in text_of(cells[1])
    assert text_of(cells[1]).endswith("predicted on rank 0 2\n")  # the class still sees the notebook's globals
    assert ("trained" in text_of(cells[3]), text_of(cells[4])) == (True, "alive\n")
