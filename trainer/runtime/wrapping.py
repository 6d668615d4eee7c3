"""What a strategy does to the model, such as adding hooks and sharding parameters, and undoing that after the run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from instep.checkpoints.stored import loaded
from instep.data.batches import digest
from instep.step.snapshot import can_be_restored, is_machinery
from instep.strategies import mapped, recompute, regions, torch_compat, tree
from instep.strategies.base import Strategy
from instep.strategies.changes import ITEMS, Change, Contents, replace_in
from instep.strategies.object_graph import ObjectGraph

from . import averaged_weights

_OPENED_ITEMS = 10_000
_HOME = "_instep_home"


class _Replaced(nn.Parameter):
    """A parameter that a shard has replaced. Code that kept it, in a list or a helper, is redirected to the shard."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def current(value: Tensor) -> Any:
            module, name = vars(value)[_HOME]
            return torch_compat.own_parameters(module)[name]

        args, kwargs = tree.map_where(lambda value: type(value) is cls, current, (args, kwargs or {}))
        return function(*args, **kwargs)


class Wrapping:
    """Records what `strategy` does to `model`, so that `undo` can reverse it after the run.

    Call `begin` before the strategy places and wraps the model, and `done` after that.
    """

    def __init__(self, model: nn.Module, strategy: Strategy) -> None:
        self.model = model
        self.strategy = strategy
        self.replacements: dict[Tensor, Tensor] = {}
        """For each of the user's parameters that the strategy has replaced, the tensor that replaced it."""
        self.originals: dict[int, object] = {}
        """The user's original parameters, by the `id` of their replacements."""
        self._before: list[Contents] = []
        self._homes: list[tuple[nn.Module, str, Tensor]] = []
        self._host_data: dict[Tensor, Tensor] = {}
        self._reverse: list[Change] = []
        self._kinds: dict[Tensor, type] = {}
        self._sources: Mapping[Tensor, Tensor] = {}
        self._averages: list[nn.Module] = []
        self._sharded_averages: list[averaged_weights.ShardedCopy] = []
        self._classes = ExitStack()

    def materialise(self, sources: Mapping[Tensor, Tensor], callbacks: Sequence[Any]) -> None:
        """Have empty tensors get the values of their `sources`: those of the model, and those that `callbacks` hold."""
        self._sources, own = sources, set(self.model.parameters())
        self._averages = averaged_weights.copies_in(callbacks) if self.strategy.shards_weights else []
        own |= {parameter for copy in self._averages for parameter in copy.parameters()}
        self.strategy.materialise({tensor: source for tensor, source in sources.items() if tensor in own})
        Strategy.materialise(self.strategy, {tensor: source for tensor, source in sources.items() if tensor not in own})

    def digest(self) -> str:
        """A checksum of the model's weights, before `begin`. Weights that are still empty are read one at a time."""
        weights, checksum = self.model.state_dict(keep_vars=True), 0
        for own in weights.values():
            is_empty = isinstance(own, Tensor) and own.is_meta and own in self._sources
            checksum = digest([loaded(self._sources[own]) if is_empty else own], most=None, start=checksum)
        return f"{checksum:08x}"

    def checkpoint_activations(self, muted: Callable[[], AbstractContextManager[Any]]) -> None:
        """Before `begin`: have the strategy's submodules run again in the backward, in the context `muted`."""
        self._classes.enter_context(recompute.checkpointing(self.model, self.strategy.activation_checkpointing, muted))

    def begin(self) -> None:
        """Remember the model as it is."""
        modules = list(self.model.modules())
        self._homes = [(own, *item) for own in modules for item in torch_compat.own_parameters(own).items()]
        self._homes = [home for home in self._homes if home[2] is not None]
        if self.strategy.alters_model:
            tables = [t for own in modules for t in (torch_compat.own_children(own), *torch_compat.hook_tables(own))]
            self._before = [Contents(own) for own in (*modules, *tables)]
            self._host_data = {own: own.data for _, _, own in self._homes if not own.is_meta}

    def done(self) -> None:
        """Note what the strategy has changed, and give each new parameter the attributes and hooks of the old one."""
        self._reverse = [Contents(before.target).change_to(before) for before in self._before]
        for change in self._reverse:
            change.parts.pop(ITEMS, None)  # hooks that the user adds from now on stay
            if isinstance(change.target, nn.Module):  # moving it has also replaced data, such as a metric's state
                change.parts = {name: old for name, old in change.parts.items() if callable(old)}
        for module, name, original in self._homes if self._before else ():
            new = torch_compat.own_parameters(module).get(name)
            if new is None or new is original or original in self.replacements:
                continue
            self.replacements[original], self._kinds[original] = new, type(original)
            self.originals[id(new)] = original
            vars(new).update(vars(original))
            for table, hooks in torch_compat.users_hooks(original).items():
                setattr(new, table, hooks)
            keeps_weights = self.strategy.world.joined  # this rank is the caller, and the run may fail
            if not original.is_meta:
                original.data = self._host_data[original] if keeps_weights else original.new_empty(0, device="cpu")
            original.grad = None
            vars(original)[_HOME] = module, name
            original.__class__ = _Replaced
        self._before, self._host_data = [], {}
        self._sharded_averages = [
            averaged_weights.ShardedCopy(own, self.model, self._sources) for own in self._averages
        ]

    def undo(self, with_weights: bool) -> None:
        """Give the model its own parts back. `with_weights` makes it a collective, which fills in their new values."""
        with self._classes:
            if self._homes:
                self._undo(with_weights)

    def _undo(self, with_weights: bool) -> None:
        weights = self._whole_weights() if with_weights else {}
        for copy in self._sharded_averages if with_weights else ():
            copy.make_whole(self.strategy.world, always_mapped=bool(self._sources))
        self._shards = [*self.replacements.values()]  # kept, so that their `id` stays theirs
        for alias, shard in self.strategy.unwrap():
            self._shards.append(alias)
            self.originals[id(alias)] = self.originals[id(shard)]
        for original, kind in self._kinds.items():
            original.__class__ = kind
            del vars(original)[_HOME]
            original.requires_grad_(self.replacements[original].requires_grad)
        for original, weight in weights.items():
            if not weight.is_meta:
                torch_compat.give_data(original, weight if original.is_meta else weight.to(original.device))
        for change in self._reverse:
            change.apply()
        for module, name, original in self._homes:
            if self.originals.get(id(torch_compat.own_parameters(module).get(name))) is original:
                setattr(module, name, original)
        self._homes, self._reverse, self.replacements, self._kinds = [], [], {}, {}

    def move_to_disk(self, trained: bool) -> None:
        """After `undo`, in rank 0: put weights in a file that the caller can map, if they were empty or are large.

        Large ones that have not been `trained` stay, since the caller has them already.
        """
        wanted = [own for own in self.model.parameters() if own in self._sources or (trained and own.requires_grad)]
        wanted = [own for own in wanted if mapped.can_move(own)]
        if self._sources or not mapped.is_small(wanted):
            for own, copy in zip(wanted, mapped.on_disk(wanted, self.strategy.world.folder), strict=True):
                own.data = copy.data

    def make_whole(self, roots: Mapping[str, object]) -> None:
        """A collective, after `undo` in a rank that is the caller: replace the shards that `roots` have kept."""
        if not self.originals:
            return
        graph = ObjectGraph(roots, is_machinery, code=True, longest=_OPENED_ITEMS)
        shards = [own for own in graph.objects if isinstance(own, DTensor) and id(own) not in self.originals]
        layouts = self.strategy.world.gather([own.shape for own in shards], "the end of the run")
        wholes = dict(self.originals)
        for shard in shards if all(own == layouts[0] for own in layouts) else ():
            whole = regions.whole_of(shard).cpu()
            wholes[id(shard)] = nn.Parameter(whole, shard.requires_grad) if isinstance(shard, nn.Parameter) else whole
        replace_in(filter(can_be_restored, graph.objects), wholes)

    def _whole_weights(self) -> dict[Tensor, Tensor]:
        """The whole weights, by the user's parameter. The model's `state_dict` may omit some, so it is the fallback."""
        if self.replacements:
            wholes = self.strategy.state_dict(nn.ParameterList(self.replacements.values()))
            return dict(zip(self.replacements, wholes.values(), strict=True))
        if type(self.strategy).state_dict is Strategy.state_dict:
            return {}
        wholes = self.strategy.state_dict(self.model)
        return {own: wholes[name] for name, own in self.model.named_parameters() if name in wholes}
