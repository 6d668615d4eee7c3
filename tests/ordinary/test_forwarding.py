"""A rank's warnings and log records reach the caller as they would in one process."""

import logging
import os
import signal
import sys
import warnings
from pathlib import Path

import pytest
from kit import Regression, loader, trainer, write
from lightning.pytorch.utilities.warnings import PossibleUserWarning

import instep


class Fussy(FutureWarning):
    def __init__(self, *, version):
        super().__init__(f"made with {version}")


def run_in_ranks(function):
    class Calling(Regression):
        def on_fit_start(self):
            if self.global_rank == 0:
                function()

    trainer(2).fit(Calling(), loader(4, 4))


@pytest.fixture
def library(tmp_path, monkeypatch):
    text = """
        import logging, warnings

        log = logging.getLogger("chatty")
        log.addHandler(logging.FileHandler("own.log", mode="w"))
        log.addHandler(logging.StreamHandler())

        def speak():
            log.warning("said once")
            warnings.warn("from the library")
        """
    write("chatty.py", text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(logging.getLogger("chatty"), "handlers", [])
    yield __import__("chatty")
    del sys.modules["chatty"]


def test_a_warning_keeps_its_class_and_its_module(library):
    def warn():
        library.speak()
        warnings.warn("possibly", PossibleUserWarning, stacklevel=1)
        warnings.warn(Fussy(version=1), stacklevel=1)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", module="chatty$")
        run_in_ranks(warn)
    assert {str(own.message): own.category for own in caught if own.category is not ResourceWarning} == {
        "possibly": PossibleUserWarning,
        "made with 1": FutureWarning,
    }


def test_each_handler_gets_a_record_once(capsys, library, caplog):
    library.log.addHandler(logging.FileHandler("added.log"))
    library.log.warning("before")
    run_in_ranks(library.speak)
    library.log.warning("after")
    assert Path("own.log").read_text() == Path("added.log").read_text() == "before\nsaid once\nafter\n"
    assert capsys.readouterr().err.count("said once") == caplog.text.count("said once") == 1


def test_a_signal_without_a_name_is_given_by_its_number():
    with pytest.raises(instep.RankDiedError, match=f"Rank 0 was killed by signal {signal.SIGRTMIN + 3} "):
        run_in_ranks(lambda: os.kill(os.getpid(), signal.SIGRTMIN + 3))


@pytest.mark.filterwarnings("error:from the library")
def test_a_warning_that_a_filter_makes_an_error_says_where_it_was_raised(library):
    with pytest.raises(UserWarning, match=r"from the library\nRaised in rank 0, at .*chatty.py:10"):
        run_in_ranks(library.speak)
