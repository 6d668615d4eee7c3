"""What one rank sends, opens and reads at start-up, in a step, at a log and at a save, in jobs of up to 1,024 ranks.

A real fit runs as each of three ranks in turn, on torch's fake process group, and its messages are recorded. Those are
then sent through the real tree of ranks, a thread for each. A message that differs between the second and the last rank
is taken to differ on all. Gradients and weights are left out: `instep plan` gives those.
"""

import pickle
import queue
import sys
import tempfile
import threading
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import cloudpickle
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import instep
from instep.checkpoints import sharded
from instep.plan.fake_compat import fake_process_group
from instep.plan.mirror import MirrorWorld
from instep.strategies import DDP, FSDP
from instep.strategies.distributed import rank_tree
from instep.strategies.launch.cluster import Cluster
from instep.strategies.launch.job import Layout, RankContext

PHASES = ("start-up", "a step", "a log", "a save")
FILE_EVENTS = ("open", "os.listdir", "os.scandir")


class Recording(MirrorWorld):
    """Keeps each message, and counts the files of `folder` that are opened, under the current `phase`."""

    joined = True
    current = None

    def __init__(self, folder):
        super().__init__(torch.device("cpu"), "nccl")
        self.local_rank, self.node_rank = self.rank % 8, self.rank // 8
        self.phase, self.messages, self.files, self.watched = "start-up", [], Counter(), folder
        self.firsts = None
        """Rank 0's messages, which a broadcast must bring."""
        Recording.current = self

    def exchange(self, message, combine=None, to_first=False):
        self.messages.append((self.phase, cloudpickle.dumps(message), combine, to_first))
        replies = super().exchange(message)
        if self.rank and combine is None:
            replies[0] = pickle.loads(self.firsts[len(self.messages) - 1][1])
        return replies

    def all_reduce(self, tensor, wait=True):
        tensor.mul_(self.size)


def note_file(event, arguments):
    world = Recording.current
    if world is not None and event in FILE_EVENTS and str(arguments[0]).startswith(world.watched):
        world.files[world.phase, "opened"] += 1
        reads = event == "open" and arguments[2] & 3 == 0 and Path(arguments[0]).is_file()
        world.files[world.phase, "read"] += Path(arguments[0]).stat().st_size if reads else 0


class Phases(Callback):
    """The fourth update is an ordinary one, the fifth logs, and the epoch's end saves."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        trainer.strategy.world.phase = {0: "start-up", 3: "a step", 4: "a log"}.get(batch_idx)


class Saves(instep.RunCheckpoint):
    def on_train_epoch_end(self, trainer, module):
        trainer.strategy.world.phase = "a save"
        super().on_train_epoch_end(trainer, module)
        trainer.strategy.world.phase = None


class Model(instep.Module):
    """It has 100 parameters. They stay zero, and so equal on all ranks, though no gradients are exchanged."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(*sizes) for _ in range(25) for sizes in [(4, 1024), (1024, 4)]))
        self.apply(lambda own: [nn.init.zeros_(weight) for weight in own.parameters(recurse=False)])

    def training_step(self, batch, batch_idx):
        loss = (self.layers(batch[0]) - batch[0]).square().mean()
        self.log_dict({"loss": loss, "input": batch[0].mean(), "largest": batch[0].max()}, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0)


@contextmanager
def without_the_others():
    """Their parts of a checkpoint never come."""
    commit = sharded.Save.commit

    def alone(save, *arguments):
        save._names = save._names[:1]
        commit(save, *arguments)

    with (
        mock.patch.object(sharded.Save, "commit", alone),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def record(strategy, rank, size, firsts):
    """The world of `rank`, after a fit."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, fake_process_group(size, rank), without_the_others():
        world = Recording(folder)
        world.firsts = firsts

        def launch(job, layout, supervision):
            return [job(RankContext(world, layout.ranks[0], folder, lambda _: None, supervision.stop, True))]

        callbacks = [Phases(), Saves(format="sharded" if strategy is FSDP else "file")]
        options = {"max_epochs": 1, "log_every_n_steps": 5, "seed": 0, "accelerator": "cpu", "default_root_dir": folder}
        with mock.patch("instep.runtime.placement.choose") as choose:
            cluster = Cluster(rank, size, rank % 8, 8, rank // 8, size // 8)
            choose.return_value = strategy(), Layout([[torch.device("cpu")]] * 8, cluster)
            trainer = instep.Trainer(callbacks=callbacks, **options)
        trainer.strategy.launch = launch
        trainer.fit(Model(), DataLoader(TensorDataset(torch.randn(6 * size, 4)), size))
    Recording.current = None
    return world


class Queues:
    """A `rank_tree.Wire` in memory."""

    def __init__(self, rank, boxes):
        self.rank, self.boxes, self.bytes, self.peers = rank, boxes, 0, set()

    def send(self, data, peers):
        for peer in peers:
            self.bytes += len(data)
            self.peers.add(peer)
            self.boxes[self.rank, peer].put(data)

    def receive(self, peer):
        self.bytes += len(data := self.boxes[peer, self.rank].get(timeout=120))
        return data


def boxes_for(size):
    """A queue for each way between a parent and its child."""
    pairs = [(rank, child) for rank in range(size) for child in rank_tree.family(rank, size)[1]]
    return {way: queue.Queue() for pair in pairs for way in (pair, pair[::-1])}


def replay(worlds, size):
    """For each phase, the bytes that each rank sends and receives. Also the most ranks that any talks to."""
    boxes = boxes_for(size)
    traffic, wires = {phase: [0] * size for phase in PHASES}, [Queues(rank, boxes) for rank in range(size)]

    def run(rank):
        for first, second, last in zip(*(own.messages for own in worlds), strict=True):
            phase, data, combine, to_first = second if rank else first
            if phase is None:
                continue
            message, wire, before = pickle.loads(data), wires[rank], wires[rank].bytes
            salt = rank.to_bytes(2) * (second[1] != last[1])
            own = rank_tree.Run(pickle.dumps(message[:2]), cloudpickle.dumps(message.content) + salt)
            merge = combine and (lambda parts, combine=combine: pickle.dumps(combine(list(map(pickle.loads, parts)))))
            rank_tree.exchange(wire, rank, size, own, merge, pickle.dumps(None) if to_first else None)
            traffic[phase][rank] += wire.bytes - before

    threads = [threading.Thread(target=run, args=[rank]) for rank in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return traffic, max(len(own.peers) for own in wires)


def count(strategy, size):
    """By phase: the messages, and the bytes and files of rank 0 and of the last rank. Then the most peers of a rank."""
    first = record(strategy, 0, size, None)
    worlds = [first, *(record(strategy, rank, size, first.messages) for rank in (1, size - 1))]
    traffic, peers = replay(worlds, size)
    found = {}
    for phase in PHASES:
        files = [(own.files[phase, "opened"], own.files[phase, "read"]) for own in (worlds[0], worlds[-1])]
        found[phase] = sum(own[0] == phase for own in first.messages), traffic[phase][0], traffic[phase][-1], files
    return found, peers


def main():
    sys.addaudithook(note_file)
    heads = ["Messages", "kB, rank 0", "kB, last rank", "Files, rank 0", "Files, last rank"]
    print("| | | " + " | ".join(heads) + " |\n" + "|---" * 7 + "|")
    for strategy in (DDP, FSDP):
        counts = [count(strategy, size) for size in (8, 64, 1024)]
        for phase in PHASES:
            rows = [found[phase] for found, _ in counts]
            columns = [[str(own[0]) for own in rows], *([f"{own[at] / 1000:,.1f}" for own in rows] for at in (1, 2))]
            columns += [
                [f"{n}" + f" ({read / 1000:.0f} kB)" * (read >= 500) for n, read in own]
                for own in zip(*(r[3] for r in rows), strict=True)
            ]
            cells = [" / ".join(own) if len(set(own)) > 1 else own[0] for own in columns]
            print(f"| `{strategy.name}` | {phase} | " + " | ".join(cells) + " |")
    print("\nThe most ranks that one talks to: " + " / ".join(str(peers) for _, peers in counts))


if __name__ == "__main__":
    main()
