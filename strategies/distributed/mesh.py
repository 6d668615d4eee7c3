"""Which share of the data a process takes, which may differ from its rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from instep.strategies.errors import ConfigError

T = TypeVar("T")


@dataclass(frozen=True)
class Mesh:
    """The ranks as a grid: one axis over the shares of a batch, and one over the ranks that work on the same share.

    Whatever concerns samples (loading, weighting, seeds, logged values) goes by `data_rank` and `data_size`.
    Whatever concerns processes (files, printing, messages) goes by the world's `rank` and `size`.
    """

    rank: int = 0
    size: int = 1
    ranks_per_share: int = 1
    """Above 1 where consecutive ranks get the same samples, as they do when they hold parts of one model."""

    def __post_init__(self) -> None:
        if self.size % self.ranks_per_share:
            raise ConfigError(f"{self.size} ranks cannot work in groups of {self.ranks_per_share}. Change `devices`.")

    @property
    def data_rank(self) -> int:
        """Which share of each global batch this process takes."""
        return self.rank // self.ranks_per_share

    @property
    def data_size(self) -> int:
        """How many shares a global batch is cut into."""
        return self.size // self.ranks_per_share

    @property
    def leads_share(self) -> bool:
        """True for one of the ranks of each share: the one that writes the share's files."""
        return self.rank % self.ranks_per_share == 0

    def one_per_share(self, by_rank: Sequence[T]) -> list[T]:
        """Pick one value per share from `by_rank`, in share order: those of the ranks along this rank's data axis."""
        return list(by_rank[self.rank % self.ranks_per_share :: self.ranks_per_share])
