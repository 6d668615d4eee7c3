"""What goes to a device, how long it stays there, and what happens when it is full."""

import gc
import weakref
from dataclasses import dataclass

import pytest
import torch
from device_kit import REAL, name, trainer
from kit import Augmented, BySGD, Regression, assert_matches_plain, assert_same, loader, note, notes, pairs
from kit import trainer as cpu_trainer
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

pytestmark = pytest.mark.gpu


@dataclass
class Partly:
    x: torch.Tensor
    lengths: torch.Tensor

    def to(self, device):
        return Partly(self.x.to(device), self.lengths)


def test_a_batchs_own_to_decides_what_moves():
    class Looking(BySGD):
        def predict_step(self, batch):
            partly, packed = batch["partly"], batch["packed"]
            places = partly.x, partly.lengths, packed.data, packed.batch_sizes, batch["plain"]
            return [str(own.device) for own in places]

    x = torch.ones(2, 3)
    batch = {"partly": Partly(x, torch.ones(2)), "packed": pack_sequence([x[0], x[1, :2]]), "plain": x}
    assert trainer("single").predict(Looking(), [batch]) == [[name(1), "cpu", name(1), "cpu", name(1)]]


@pytest.mark.parametrize("takes_mean", [False, True])
def test_an_accumulation_window_holds_one_batch_on_the_device(takes_mean):
    seen, most = [], []

    class Counting(BySGD):
        def training_step(self, batch, batch_idx):
            seen.append(weakref.ref(batch[0]))
            most.append(len({id(own()) for own in seen if own() is not None}))
            return self.global_mean(self.errors(batch)) if takes_mean else self.loss(batch)

    assert_matches_plain(Counting(), trainer("single", accumulate_grad_batches=8), loader(64, 4), loader(64, 32))
    assert max(most) <= 1 + takes_mean  # the first batch waits for its second pass


def test_nothing_stays_on_the_device_after_a_fit():
    def on_device():
        gc.collect()
        return [own for own in gc.get_objects() if type(own) is torch.Tensor and not own.is_cpu and own.numel() > 1]

    before, model, own = on_device(), Regression(), trainer("single")
    expected = Regression()
    expected.load_state_dict(model.state_dict())
    own.fit(model, loader())
    assert len(on_device()) == len(before)
    own.max_epochs = 2
    own.fit(model, loader())
    cpu_trainer(max_epochs=2).fit(expected, loader())
    assert_same(model, expected)


def test_tensors_in_objects_arrive_on_the_ranks_own_device():
    class Sending(BySGD):
        def on_train_start(self):
            sent = {"there": torch.ones(2, device=self.device), "host": torch.ones(2)}
            got = self.trainer.strategy.broadcast(sent)
            note("places", [got["there"].device == self.device, got["host"].is_cpu, got["there"].sum().item()])

    trainer("ddp").fit(Sending(), loader(4))
    assert notes("places") == [[True, True, 2]] * 2


@pytest.mark.parametrize("strategy", ["single", "ddp"])
def test_workers_and_pinned_memory_change_no_result(strategy):
    model, expected = BySGD(), BySGD()
    expected.load_state_dict(model.state_dict())
    cpu_trainer().fit(expected, DataLoader(Augmented(40), 8, shuffle=True))
    trainer(strategy).fit(model, DataLoader(Augmented(40), 8, shuffle=True, num_workers=2, pin_memory=True))
    assert_same(model, expected)


def test_running_out_of_memory_halves_the_micro_batches():
    """On CUDA the allocator really refuses: a sample takes 256 MiB, and the process may have 1.5 GiB."""

    class Greedy(BySGD):
        def training_step(self, batch, batch_idx):
            if REAL:
                torch.empty(len(batch[0]), 256 << 20, dtype=torch.uint8, device=self.device)
            elif len(batch[0]) > 5:
                raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
            note("rows", len(batch[0]))
            return self.loss(batch)

        def setup(self, stage):
            if REAL:
                torch.cuda.set_per_process_memory_fraction((3 << 29) / torch.cuda.mem_get_info()[1])

    with pytest.warns(UserWarning, match="Out of memory"):
        assert_matches_plain(Greedy(), trainer("ddp", devices=[0], micro_batch_size="auto"), loader(32, 16))
    assert set(notes("rows")) == {4}


def test_a_large_buffer_is_not_copied_in_every_update_of_several_passes():
    class Buffered(BySGD):
        def __init__(self):
            super().__init__()
            self.table = nn.Module()
            self.table.register_buffer("values", torch.zeros(12345))

    class Clones(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.Tensor.clone and args[0].numel() == 12345
            return function(*args, **(kwargs or {}))

    with Clones() as clones:
        trainer("single", accumulate_grad_batches=2).fit(Buffered(), DataLoader(pairs(48), 4))
    assert clones.count <= 1
