"""The budget of a training run, and its learning rate over time."""

from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

import numpy as np

_BUDGETS = "steps", "minutes"
_MAY_BE_ZERO = "weight_decay", "seed"


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How long and how fast to train. The run ends at whichever limit comes first.

    The learning rate rises over ``warmup`` steps, holds, and falls linearly to zero over the last
    ``decay`` of the budget. A run that is still holding can therefore be resumed with a larger
    budget at no loss. It is validated, and its checkpoint saved, every ``report_every`` steps.
    """

    steps: int | None = None
    minutes: float | None = None
    learning_rate: float = 1.2e-3
    weight_decay: float = 0.05
    warmup: int = 100
    decay: float = 0.9
    seed: int = 0
    report_every: int = 500

    def __post_init__(self) -> None:
        if self.steps is None and self.minutes is None:
            raise ValueError("got neither steps nor minutes; give a positive budget")
        for name, value in asdict(self).items():
            if isinstance(value, Real) and 0 < float(value) < np.inf:
                continue
            if name in _BUDGETS:
                allowed, wanted = value is None, "budget"
            elif name in _MAY_BE_ZERO:
                allowed, wanted = isinstance(value, Real) and value == 0, "number or 0"
            else:
                allowed, wanted = False, "number"
            if not allowed:
                raise ValueError(f"got {name}={value!r}; give a positive {wanted}")

    def __identity__(self) -> dict[str, Any]:
        """A run stays the same one when its budget, or how often it reports, is changed."""
        return asdict(self) | dict.fromkeys([*_BUDGETS, "report_every"])

    def fraction(self, step: int, seconds: float) -> float:
        """The fraction of the budget that is spent after so many steps and seconds."""
        return max(step / (self.steps or np.inf), seconds / 60 / (self.minutes or np.inf))

    def rate(self, step: int, seconds: float) -> float:
        """The learning rate for the next step, after so many steps and seconds."""
        remaining = 1 - self.fraction(step, seconds)
        return self.learning_rate * min((step + 1) / self.warmup, 1, remaining / self.decay)
