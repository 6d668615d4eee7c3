"""From a loaded share to a batch on the device, through the user's transfer hooks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from instep.core.lightning_compat import data_hook
from instep.core.precision import Precision
from instep.strategies import tree
from instep.strategies.devices import is_host
from instep.strategies.watchdog.heartbeat import Heartbeat

from .batches import Splitter
from .share import Rows, Share
from .upload import Uploader


class Transfer:
    """Converts each share's batch once, and moves it to `device`.

    Args:
        datamodule: Its transfer hooks take the place of the model's.
        model: The user's module.
        device: Where the model takes its input.
        precision: Converts the batch first.
        reseed: Called with the loader's and the batch's index before any hooks run. They may augment, and a
            two-pass update calls them ahead of time, so their noise must depend on the batch alone.
        heartbeat: Is told of waits for the device.
    """

    def __init__(
        self,
        datamodule: Any,
        model: Any,
        device: torch.device,
        precision: Precision,
        reseed: Callable[[int, int], None],
        heartbeat: Heartbeat | None = None,
    ) -> None:
        self._before = data_hook(datamodule, model, "on_before_batch_transfer")
        self._move = data_hook(datamodule, model, "transfer_batch_to_device")
        self._after = data_hook(datamodule, model, "on_after_batch_transfer")
        self._upload: Callable[[Any], Any] | None = None if is_host(device) else partial(tree.to_device, device=device)
        if device.type != "cpu":
            self._upload = Uploader(device, heartbeat or Heartbeat())
        self.has_hooks = bool(self._before or self._move or self._after)
        self._device = device
        self._precision = precision
        self._reseed = reseed
        self.splitter = Splitter()
        """Cuts the transferred batches. There is one for the run, since it learns their layout."""

    def batch_of(self, share: Share, loader_index: int) -> Any:
        """The batch of `share`, which came from the loader `loader_index`, on the device."""
        if not share.on_device:
            batch = self._precision.convert_batch(share.batch)
            if self.has_hooks:
                self._reseed(loader_index, share.index)
            if self._before is not None:
                batch = self._before(batch, loader_index)
            if self._move is not None:
                batch = self._move(batch, self._device, loader_index)
            elif self._upload is not None:
                batch = self._upload(batch)
            share.loaded = share.batch
            share.batch = batch if self._after is None else self._after(batch, loader_index)
            share.on_device = True
        return share.batch

    def release(self, share: Share) -> None:
        """Free the transferred batch of `share`. `batch_of` would transfer it again."""
        if share.on_device:
            share.batch, share.loaded, share.on_device = share.loaded, None, False

    def for_hooks(self, share: Share, loader_index: int) -> Any:
        """The batch of `share` and `loader_index` for batch hooks: as `batch_of`, but of no rows if it is empty.

        Every rank runs the hooks, since they may hold collectives.
        """
        batch = self.batch_of(share, loader_index)
        return batch if share.size else self.splitter.emptied(batch, share.rows)


class HookOutputs:
    """The step's outputs for batch hooks. A rank with an empty share ran no step, and gets outputs of no rows."""

    def __init__(self, splitter: Splitter) -> None:
        self._splitter = splitter
        self._latest: tuple[Any, Rows] = None, ()

    def for_share(self, share: Share, outputs: Any) -> Any:
        """`outputs`, or for an empty `share` the latest real ones with their samples taken out."""
        if share.size:
            self._latest = outputs, share.rows
            return outputs
        return self._splitter.emptied(*self._latest)
