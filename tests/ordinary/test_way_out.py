"""What goes to the ranks arrives as it was, or is named."""

import functools
import gzip
import importlib
import os
import resource
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from kit import Regression, assert_matches_plain, loader, note, notes, pairs, trainer, write
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset
from tqdm import tqdm

import instep


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Writes a module and imports it. In a folder named site-packages it counts as a library."""
    names = []

    def make(name, text, folder="."):
        write(f"{folder}/{name}.py", text)
        monkeypatch.syspath_prepend(tmp_path / folder)
        names.append(name)
        return importlib.import_module(name)

    yield make
    for name in names:
        del sys.modules[name]


def in_ranks(function):
    """What `function` returns in each of two ranks."""

    class Asking(Regression):
        def predict_step(self, batch):
            return function()

    return trainer(2).predict(Asking(), loader(2, 1))


def test_settings_registries_and_patches_in_the_users_modules(imported):
    own = imported(
        "own_settings",
        """
        RATE, LAYERS, REGISTRY = 0.001, [1], {}
        class Config:
            width = 1
        def activation(x): return x
        def read(): return RATE, LAYERS, sorted(REGISTRY), Config.width, activation(1)
        """,
    )
    own.RATE, own.Config.width, own.activation = 0.05, 8, lambda x: -x
    own.LAYERS.append(2)
    own.REGISTRY["mine"] = lambda: None
    assert in_ranks(own.read) == [(0.05, [1, 2], ["mine"], 8, -1)] * 2


def test_settings_registries_and_patches_in_a_library(imported, monkeypatch):
    library = imported(
        "some_library",
        """
        MAX_PIXELS, _backend, _started, _models = 10, "slow", False, {}
        def set_backend(name):
            global _backend
            _backend = name
        def start():
            global _started
            _started = True
        def register(function): _models[function.__name__] = function
        class Layer:
            def forward(self): return "theirs"
        """,
        folder="site-packages",
    )

    def mine():
        return "registered"

    library.MAX_PIXELS, library.Layer.forward = None, lambda self: "patched"
    library.set_backend("fast"), library.register(mine), library.start()
    monkeypatch.setattr(nn.functional, "gelu", lambda x: x + 1)

    def read():
        import some_library as lib

        patched = nn.GELU().forward.__globals__["F"].gelu(1)
        return lib.MAX_PIXELS, lib._backend, lib._started, lib._models["mine"](), lib.Layer().forward(), patched

    assert in_ranks(read) == [(None, "fast", False, "registered", "patched", 2)] * 2


def test_a_librarys_own_functions_under_other_names(monkeypatch):
    monkeypatch.setattr(np, "float_", np.float64, raising=False)
    monkeypatch.setattr(np, "total", np.sum, raising=False)
    monkeypatch.setattr(np, "int", int, raising=False)
    floor, ceil = np.floor, np.ceil
    monkeypatch.setattr(np, "floor", ceil)
    monkeypatch.setattr(np, "ceil", floor)
    monkeypatch.setattr(np, "mean", np.median)
    monkeypatch.setattr(torch.Tensor, "arctan", torch.Tensor.neg)
    monkeypatch.setattr(torch.Tensor, "__matmul__", torch.Tensor.add)

    def read():
        two = torch.tensor(2.0)
        by_numpy = np.float_(1), np.total([1, 2]), np.int(1.5), np.floor(0.5), np.ceil(0.5), np.mean([0, 1, 8])
        return by_numpy, two.arctan().item(), (two @ two).item()

    assert in_ranks(read) == [((1, 3, 1, 1, 0, 1), -2, 4)] * 2


def test_the_usual_ways_to_quieten_tqdm(monkeypatch):
    monkeypatch.setattr(tqdm, "__init__", vars(tqdm)["__init__"])
    monkeypatch.setattr(tqdm, "monitor_interval", 10)
    tqdm.__init__ = functools.partialmethod(tqdm.__init__, disable=True)
    tqdm.monitor_interval = 0  # tqdm's own code writes it too
    assert in_ranks(lambda: (tqdm([]).disable, tqdm.monitor_interval)) == [(True, 0)] * 2


def test_a_partial_method_over_a_librarys_own_that_a_helper_has_set(monkeypatch):
    monkeypatch.setattr(tqdm, "__init__", functools.partialmethod(tqdm.__init__, disable=True))
    assert in_ranks(lambda: tqdm([]).disable) == [True] * 2


def test_nested_settings_of_a_library_and_the_state_that_it_keeps_for_itself(imported):
    library = imported(
        "nested_library",
        """
        conf, _pid, started = {"old": {"kept": 1, "range": {"low": 0, "high": 1}}}, (1, 0, 0), False
        def set_pid(*gains):
            global _pid
            _pid = gains
        def start():
            global started
            started = True
        def read(): return conf, _pid, started
        """,
        folder="site-packages",
    )
    library.conf["s3"] = {"anon": True, "client": {"hosts": ["a", "b"]}}
    library.conf["old"]["range"].update(low=1, high=0)
    library.set_pid(2, 1, 0), library.start()
    imported("own_state", "")
    import own_state

    own_state.started, own_state.results = True, {}  # neither says anything of the library, or is worth a warning
    for change in (None, lambda own: own["hosts"].append("c"), lambda own: own.update(servers=own.pop("hosts"))):
        change and change(library.conf["s3"]["client"])
        with warnings.catch_warnings(action="error"):
            assert in_ranks(library.read) == [(library.conf, (2, 1, 0), False)] * 2


def test_a_librarys_notes_stay_behind_and_a_replaced_dict_leaves_the_old_one_alone(imported):
    library = imported(
        "noting_library",
        """
        DEFAULTS, opened = {"rate": 1, "decay": 2}, {}
        class Presets:
            table = {"small": DEFAULTS, "large": DEFAULTS}
        def add_source(name): opened[name] = None
        def load(name): opened[name] = {"size": 3}
        def read(): return Presets.table, opened
        """,
        folder="site-packages",
    )
    library.Presets.table["large"] = {"rate": 5}
    library.load("train")
    assert in_ranks(library.read) == [({"small": {"rate": 1, "decay": 2}, "large": {"rate": 5}}, {})] * 2


def test_what_the_running_code_assigns_in_a_library(imported, monkeypatch):
    imported("plain_library", "def read(): return EXTRA\n", folder="site-packages")
    import plain_library
    import torch.nn.functional as functional
    from torch.nn import Dropout

    for owner, name in [(Dropout, "forward"), (functional, "elu"), (functional, "old_elu"), (np.random, "rand")]:
        monkeypatch.setattr(owner, name, getattr(owner, name, None), raising=False)  # to be undone
    plain_library.EXTRA = {"sizes": np.arange(3)}
    Dropout.forward = nn.Identity.forward
    functional.old_elu = functional.elu
    functional.elu = lambda x: functional.old_elu(x) + 1
    np.random.rand = np.random.randn

    def read():
        ones, same_generator = torch.ones(99), np.random.rand == np.random.randn
        total = plain_library.read()["sizes"].sum()
        return total, Dropout().train()(ones).min().item(), functional.elu(ones)[0].item(), same_generator

    assert in_ranks(read) == [(3, 1, 2, True)] * 2


def test_an_attribute_that_was_added_to_a_library_and_cannot_be_sent_is_named(imported):
    imported("bare_library", "def read(): return 1\n", folder="site-packages")
    import bare_library

    bare_library.guard = threading.Lock()
    with pytest.warns(UserWarning, match=r"`bare_library\.guard`.*lock"):
        in_ranks(bare_library.read)


def test_a_global_that_cannot_be_sent_is_named(imported):
    own = imported("own_handles", "LOCK = None\ndef read(): return LOCK is None\n")
    own.LOCK = threading.Lock()
    with pytest.warns(UserWarning, match=r"`own_handles\.LOCK`.*torchrun"):
        in_ranks(own.read)


def test_the_settings_of_the_process_and_resolvers(monkeypatch):
    def read():
        os.umask(mask := os.umask(0))
        limit, sharing = resource.getrlimit(resource.RLIMIT_NOFILE)[0], torch.multiprocessing.get_sharing_strategy()
        return mask, limit, sharing, np.geterr()["divide"], torch._dynamo.config.recompile_limit, config.rate

    OmegaConf.register_new_resolver("halve", lambda value: value / 2, replace=True)
    config = OmegaConf.create({"base": 0.1, "rate": "${halve:${base}}"})
    limits, mask = resource.getrlimit(resource.RLIMIT_NOFILE), os.umask(0o077)
    resource.setrlimit(resource.RLIMIT_NOFILE, (999, limits[1]))
    torch.multiprocessing.set_sharing_strategy("file_system")
    try:
        with np.errstate(divide="raise"), torch._dynamo.config.patch(recompile_limit=3):
            assert in_ranks(read) == [(0o077, 999, "file_system", "raise", 3, 0.05)] * 2
    finally:
        os.umask(mask), resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        torch.multiprocessing.set_sharing_strategy("file_descriptor")
        OmegaConf.clear_resolver("halve")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_open_file_keeps_its_offsets(newline):
    class Lines(Dataset):
        def __init__(self, file):
            self.file, self.offsets = file, []
            for _ in range(12):
                self.offsets.append(file.tell())
                file.readline()

        def __len__(self):
            return 12

        def __getitem__(self, index):
            self.file.seek(self.offsets[index])
            return self.file.readline()

    class Echo(Regression):
        def predict_step(self, batch):
            return batch

    lines = [f"{number} café crème\n" for number in range(12)]
    with open("rows.txt", "w", encoding="latin-1", newline=newline) as file:
        file.writelines(lines)
    with open("rows.txt", encoding="latin-1") as file:
        batches = trainer(2).predict(Echo(), DataLoader(Lines(file), 4))
    assert [line for batch in batches for line in batch] == lines


def test_ranks_with_different_splits_are_stopped():
    class Splitting(Regression):
        def train_dataloader(self):
            return DataLoader(Subset(pairs(40), np.random.default_rng().permutation(40)[:24].tolist()), 6)

    with pytest.raises(instep.ConfigError, match=r"different data sets \(Subset\).*without a seed"):
        trainer(2).fit(Splitting())


def test_a_harmless_difference_between_data_sets_is_allowed():
    class Tagged(Subset):
        pass

    class Tagging(Regression):
        def setup(self, stage):
            data.dataset.process = os.getpid()

    data = DataLoader(Tagged(pairs(12), range(12)), 6)
    with pytest.warns(UserWarning, match="process"):
        assert_matches_plain(Tagging(), trainer(2), data)


def test_the_options_of_a_compiled_model_are_kept_and_belong_to_it():
    def backend(graph, inputs):
        note("graphs", 1)
        return graph

    own = trainer()
    own.fit(torch.compile(Regression(), backend=backend, fullgraph=True), loader(7, 7))
    assert notes("graphs") == [1]

    class Eager(Regression):
        def loss(self, batch):
            assert not torch.compiler.is_compiling()
            return super().loss(batch)

    own.fit(Eager(), loader(7, 7))
    assert (own.global_step, notes("graphs")) == (1, [1])


def test_the_globals_of_a_large_project_do_not_stop_a_run(imported):
    """A library that is checked out beside the script counts as the user's own, with all its odd objects."""
    own = imported(
        "own_project",
        """
        import threading
        def optional_import():
            class Missing:
                def __getattr__(self, name):
                    raise self.error
            return Missing()
        extra, LOCK, HISTORY = optional_import(), threading.Lock(), []
        def read(unused=False):
            HISTORY.append(1)
            return (extra, LOCK) if unused else len(HISTORY)
        """,
    )
    own.HISTORY.append(0)
    assert in_ranks(own.read) == [2, 2]
    assert own.HISTORY == [0, 1]


def test_state_that_pickle_does_not_see(imported, monkeypatch):
    own = imported(
        "own_hidden",
        """
        import contextvars, functools, threading, types, torch
        MODE, LOCAL = contextvars.ContextVar("mode", default="slow"), threading.local()
        @functools.lru_cache
        def settings(): return types.SimpleNamespace(rate=1)
        @functools.singledispatch
        def describe(value): return "anything"
        def scale(): return scale.factor
        scale.factor = 1
        def read():
            return MODE.get(), LOCAL.name, settings().rate, describe(1), scale(), torch.nn.BatchNorm1d(1).eps
        """,
    )
    own.MODE.set("fast"), own.describe.register(int, lambda _: "a number")
    own.LOCAL.name, own.settings().rate, own.scale.factor = "mine", 2, 3
    monkeypatch.setattr(nn.BatchNorm1d, "__init__", functools.partialmethod(nn.BatchNorm1d.__init__, eps=0.1))
    assert in_ranks(own.read) == [("fast", "mine", 2, "a number", 3, 0.1)] * 2


def test_a_library_that_wraps_the_showing_of_warnings(imported, monkeypatch):
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    text = """
        import warnings
        earlier = warnings.showwarning
        def show(*arguments): earlier(*arguments)
        warnings.showwarning = show
        def complain(): warnings.warn("from a rank")
        """
    library = imported("wrapping_library", text, folder="site-packages")
    with pytest.warns(UserWarning, match="from a rank"):
        in_ranks(library.complain)


def test_what_prepare_data_assigns_is_there_in_setup():
    class Preparing(Regression):
        def prepare_data(self):
            self.classes = ["cat", "dog"]

        def predict_step(self, batch):
            return len(self.classes)

    assert trainer(2).predict(Preparing(), loader(2, 1)) == [2, 2]


def test_a_default_dtype_that_an_import_has_set_and_the_script_has_undone(monkeypatch):
    write("doubling.py", "import torch\ntorch.set_default_dtype(torch.float64)\nclass Helper: pass\n")
    monkeypatch.syspath_prepend(".")

    class Looking(Regression):
        def on_train_start(self):
            note("dtype", str(torch.get_default_dtype()))

    model = Looking()
    model.helper = importlib.import_module("doubling").Helper()
    torch.set_default_dtype(torch.float32)
    trainer(2, precision="32-true").fit(model, loader())
    assert notes("dtype") == ["torch.float32"] * 2


@pytest.mark.parametrize("mode", ["wt", "rt"])
def test_a_compressed_file_is_not_taken_for_a_plain_one(mode):
    with gzip.open("rows.gz", "wt") as file:
        file.write("a row\n")
    model = Regression()
    with gzip.open("rows.gz", mode) as model.file, pytest.raises(instep.ConfigError, match=r"file`.*compressed"):
        trainer(2).fit(model, loader())
