"""Give each refusal its possible causes. A control is credited or blamed only where it is the sole one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum

from injflood.checks.view import View
from injflood.history import BREAKER_OPEN, Record

LIMIT, BREAKER = "limit", "breaker"
"""The two controls that a refusal's form can point to."""


class Chance(IntEnum):
    """How well a control, working as declared, explains a refusal."""

    NONE = 0
    SLIGHT = 1
    """Enough to excuse another control, but the refusal still shows that the other was pressed."""
    REAL = 2


@dataclass(frozen=True)
class Refuser:
    """A control that turns requests away."""

    chance: Callable[[Record], Chance]
    may_precede_store: bool = False
    """Whether it may rightly refuse a duplicate that the store could have answered."""


class Attribution:
    def __init__(self, view: View, controls: Mapping[str, Callable[[View, "Attribution"], Refuser]]) -> None:
        self.refusers = {name: make_refuser(view, self) for name, make_refuser in controls.items()}

    def chance(self, control: str, refusal: Record) -> Chance:
        if refusal.outcome == BREAKER_OPEN:
            return Chance.REAL if control == BREAKER else Chance.NONE
        return self.refusers[control].chance(refusal) if control in self.refusers else Chance.NONE

    def of_others(self, refusal: Record, *controls: str) -> Chance:
        """The best explanation that any control but these gives."""
        others = (self.chance(name, refusal) for name in self.refusers if name not in controls)
        return max(others, default=Chance.NONE)

    def points_to(self, control: str, refusal: Record) -> bool:
        """Whether no other control can have made the refusal."""
        return not self.of_others(refusal, control)

    def came_before_store(self, refusal: Record, least: Chance = Chance.SLIGHT) -> bool:
        ahead = (name for name, each in self.refusers.items() if each.may_precede_store)
        return any(self.chance(name, refusal) >= least for name in ahead)
