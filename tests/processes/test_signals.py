"""SIGTERM and Ctrl-C, sent to a whole job as a terminal or a scheduler sends them."""

import os
import sys
import time

import torch
from kit import notes, started, wait_for, write


def test_signals_to_the_caller_and_a_second_ctrl_c():
    script = """
        import time
        from kit import *

        class Slow(Regression):
            def loss(self, batch):
                note(self.name, 1)
                time.sleep(self.pause)
                return super().loss(batch)

        for name, ranks, pause in [("term", 2, 0.05), ("int", 2, 0.05), ("stuck", 2, 600), ("own", 1, 600)]:
            Slow.name, Slow.pause = name, pause
            try:
                data = DataLoader(Augmented(4000), 4, num_workers=1)
                trainer(ranks, enable_checkpointing=True, default_root_dir=name).fit(Slow(), data)
            except BaseException as error:
                note("ends", [repr(error), time.time()])
    """
    with started("setsid", sys.executable, write("script.py", script)) as process:
        sent = []
        for name, numbers in {"term": [15], "int": [2], "stuck": [2, 2], "own": [2, 2]}.items():
            wait_for(lambda name=name: notes(name))
            for number in numbers:
                time.sleep(0.3)
                os.killpg(process.pid, number)  # as a terminal or a scheduler does
            sent.append(time.time())
        process.communicate(timeout=30)
    errors, times = zip(*notes("ends"), strict=True)
    assert errors == ("SystemExit(143)", "SystemExit(130)", "KeyboardInterrupt()", "KeyboardInterrupt()")
    assert all(ended - second < 2 for ended, second in zip(times[2:], sent[2:], strict=True))
    for name in ("term", "int"):
        assert torch.load(f"{name}/checkpoints/last.ckpt")["global_step"] == len(notes(name)) // 2
