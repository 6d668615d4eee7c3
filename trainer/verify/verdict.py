"""The result of `verify`."""

from dataclasses import dataclass, field


@dataclass
class Verdict:
    """The result of `verify`. It is true if the numbers are the same, and prints as a report."""

    compared: str
    tolerance: float
    largest: float = 0.0
    """The largest difference, relative to the largest value of its kind in that step."""
    step: int | None = None
    tensor: str | None = None
    """Where the runs first differ: a gradient, a weight, a validation metric, or an attribute after the run."""
    causes: list[str] = field(default_factory=list)
    but_for_noise: bool = False
    """Whether the runs differ, but are the same under `exact_noise`."""

    def __bool__(self) -> bool:
        return self.step is None

    def __str__(self) -> str:
        lines = [self.compared, f"largest difference: {self.largest:.2e} (tolerance {self.tolerance:.0e})"]
        if self:
            return "\n".join([*lines, "verdict: the same"])
        causes = [f"cause: {cause}" for cause in self.causes]
        if self.but_for_noise:
            return "\n".join([*lines, "verdict: the same, but for noise", *causes])
        return "\n".join([*lines, f"verdict: DIFFERENT, first at step {self.step}, in {self.tensor}", *causes])
