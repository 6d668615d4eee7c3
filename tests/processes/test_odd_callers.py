"""Callers with closed streams, many open files or a debugger on their terminal."""

import os
import pty
import select
import sys
from pathlib import Path

from kit import notes, started, wait_for, write


def test_odd_processes_train_to_the_end_and_print_no_traceback():
    script = """
        import resource, signal, threading
        from kit import *

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        files = [open(os.devnull) for _ in range(1100)]
        sys.path += [Path("src"), None, "it's \\"here\\"\\n"]

        class Chatty(Regression):
            def on_train_batch_end(self, *_):
                print("step " * 1000, flush=True)

        class Stalling(Regression):
            def loss(self, batch):
                for _ in range(400):
                    time.sleep(0.05)

        def fit(strategy, workers=0):
            own = trainer(strategy, enable_progress_bar=True, enable_checkpointing=True)
            own.fit(Chatty(), loader(num_workers=workers))
            note("steps", own.global_step)

        def stall():
            try:
                trainer(hang_timeout=1).fit(Stalling(), loader())
            except instep.HangError as error:
                note("steps", "script.py" in str(error))

        fit("single", workers=1)
        fit("ddp")
        (thread := threading.Thread(target=stall)).start()
        thread.join()
        stall()
        for name in ("select", "json", "signal", "types"):
            write(f"{name}.py", "raise SystemExit")
        sys.stdout.close()
        fit("ddp")
        stall()
        sys.stdout = None
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        fit("single")
    """
    with started(sys.executable, write("script.py", script)) as process:
        process.stdout.close()  # as `| head` does
        err = process.stderr.read()
        assert process.wait() == 0, err
    assert notes("steps") == [5, 5, True, True, 5, True, 5]
    assert "Traceback" not in err


def test_the_bar_leaves_a_debuggers_prompt_alone_and_a_killed_caller_leaves_no_files():
    script = """
        from kit import *

        class Debugged(Regression):
            def on_train_batch_end(self, outputs, batch, batch_idx):
                time.sleep(0.15)
                if batch_idx == 3:
                    breakpoint()

        class Stuck(Regression):
            def loss(self, batch):
                note("stuck", 1)
                time.sleep(600)

        trainer(enable_progress_bar=True).fit(Debugged(), loader())
        trainer(2).fit(Stuck(), loader())
    """
    ours, theirs = pty.openpty()
    Path("tmp").mkdir()
    name, shown = os.ttyname(theirs), b""
    command = ["sh", "-c", f'exec "$0" "$1" <{name} >{name}', sys.executable, write("script.py", script)]
    with started(*command, TMPDIR=os.path.abspath("tmp"), TERM="xterm") as process:
        while b"(Pdb) " not in shown:
            shown += os.read(ours, 4096)
        assert b"samples/s" in shown
        assert shown.endswith(b"(Pdb) ")
        assert not select.select([ours], [], [], 1)[0]
        os.write(ours, b"continue\n")
        wait_for(lambda: notes("stuck"))
        process.kill()
    for descriptor in (ours, theirs):
        os.close(descriptor)
    assert [name for name in os.listdir("tmp") if not name.startswith("torchinductor")] == []
