"""The exact decision for a small history: try each order of the requests against a model's step.

Given an order, all that a model asks of the instants is bounds on their differences. A table of the
tightest such bounds shows at once when they contradict each other.
"""

import math
from collections.abc import Iterator
from typing import Generic

from .model import ADMITTED, MAYBE, TIE, Gap, Move, Policy, Row, State, Step

SMALL = 8
# How many steps are tried before the history is taken to fit.
BUDGET = 4000

# The unknown instants: time zero, the start of some clock window, then one for each request.
ZERO, PHASE, FIRST_REQUEST = range(3)

# table[a][b] is the most that instant a can be after instant b.
Table = list[list[float]]


def fits(policy: Policy, ops: list[Row], step: Step[State], empty: State) -> bool:
    """False only if no order of `ops`, and no instants within their intervals, satisfies `step`."""
    if all(op[2] == MAYBE for op in ops):
        return True
    origin = min(op[0] for op in ops)
    horizon = max(op[1] for op in ops if op[2] != MAYBE)  # A later MAYBE changes no answer.
    relevant = sorted(op for op in ops if op[0] <= horizon)
    earliest = [0.0, -math.inf, *(op[0] - origin for op in relevant)]
    latest = [0.0, math.inf, *(min(op[1], horizon) - origin for op in relevant)]
    table = [[high - low for low in earliest] for high in latest]
    for at, row in enumerate(table):
        row[at] = 0.0
    waiting = {at: op[2] for at, op in enumerate(relevant, FIRST_REQUEST)}
    return _Search(policy, step).extends(empty, table, ZERO, waiting)


class _Search(Generic[State]):
    def __init__(self, policy: Policy, step: Step[State]) -> None:
        self.policy, self.step, self.budget = policy, step, BUDGET

    def extends(self, state: State, table: Table, last: int, waiting: dict[int, int]) -> bool:
        required = [at for at, kind in waiting.items() if kind != MAYBE]
        if not required:
            return True
        for at in [*required, *(at for at in waiting if at not in required)]:
            order = [Gap(last, at, 0), *(Gap(at, other, 0) for other in required if other != at)]
            if (ordered := _tightened(table, order)) is None:
                continue
            rest = {other: kind for other, kind in waiting.items() if other != at}
            for move in self._moves(at, waiting[at]):
                for after, gaps in self.step(self.policy, state, move):
                    self.budget -= 1
                    if self.budget < 0:
                        return True
                    if gaps and _out_of_reach(ordered, gaps[0], at):
                        break
                    tighter = _tightened(ordered, gaps)
                    if tighter is not None and self.extends(after, tighter, at, rest):
                        return True
        return False

    def _moves(self, at: int, kind: int) -> Iterator[Move]:
        yield Move(at, kind, kind in (ADMITTED, MAYBE) or self.policy.charges_rejections)
        if kind == MAYBE and self.policy.algorithm in ("fixed-window", "sliding-counter"):
            yield Move(at, kind, False)  # It can move the windows on without taking a slot.


def _out_of_reach(table: Table, gap: Gap, at: int) -> bool:
    """Whether a clock window starts after the request. Models offer those in order and without end."""
    return (gap.later, gap.earlier) == (PHASE, at) and table[at][PHASE] + gap.most + TIE < 0


def _tightened(table: Table, gaps: list[Gap]) -> Table | None:
    for later, earlier, most in gaps:
        most += TIE
        if table[earlier][later] + most < 0:
            return None
        if most < table[later][earlier]:
            onward = table[earlier]
            table = [
                [old if old <= via + rest else via + rest for old, rest in zip(row, onward, strict=True)]
                if (via := row[later] + most) < row[earlier]
                else row
                for row in table
            ]
    return table
