"""A one-device fit needs no call that only Linux has. This takes them away; it is no test of macOS or Windows."""

import sys

from kit import run, write

SCRIPT = """
    import ctypes, faulthandler, os, select, signal, sys, warnings
    import lightning, psutil, pytest, torch

    for module, names in {
        os: "fork register_at_fork memfd_create sched_getaffinity posix_fallocate pread pwrite killpg setsid mkfifo",
        signal: "SIGRTMIN SIGHUP SIGUSR1 SIGUSR2 SIGKILL SIGALRM SIGCONT sigwaitinfo pthread_sigmask",
        select: "poll",
        faulthandler: "register unregister",
    }.items():
        for name in names.split():
            delattr(module, name)
    sys.modules.update(fcntl=None, resource=None)
    load = ctypes.CDLL.__init__  # Windows has no library named None
    ctypes.CDLL.__init__ = lambda self, name, *rest, **more: load(self, os.fspath(name), *rest, **more)
    sys.platform = "win32"
    import instep.strategies.system
    sys.platform = "linux"  # torch and the standard library stay as they were built

    import instep
    from kit import Regression, assert_same, loader, plain, trainer

    expected = plain(model := Regression(), loader(), epochs=2)
    for epochs in (1, 2):
        own = trainer(max_epochs=epochs, enable_checkpointing=True, logger=True)
        own.fit(model, loader(), loader(), ckpt_path="last")
    assert_same(model, expected)
    own.predict(model, loader(), output_dir="outputs")
    assert len(instep.load_predictions("outputs")) == 5
    with pytest.raises(instep.ConfigError, match="can start ranks only on Linux"):
        trainer(2).fit(model, loader())
"""


def test_a_one_device_fit_resume_and_prediction_go_without_them():
    _, err = run(sys.executable, write("script.py", SCRIPT))
    assert "The watchdog does not run on this system" in err
    assert "cannot be locked (not supported on Windows)" in err
