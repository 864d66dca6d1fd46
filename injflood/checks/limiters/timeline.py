"""A history as sorted instants, and the counting arguments that the models share.

However the decisions fall, the k-th of them lies between the k-th `sent` and the k-th `done`, and the
requests that can fall in [a, b] number (sent by b) - (done before a).
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from heapq import heapify, heappushpop
from itertools import accumulate, repeat
from operator import itemgetter

from .model import TIE, Policy, Row, Violation, requests_were, seconds, violation

SENT, DONE = itemgetter(0), itemgetter(1)

Span = tuple[float, float]


class Group:
    """Some requests in the order of sending, with their `sent` and their `done` each sorted apart."""

    def __init__(self, ops: list[Row]) -> None:
        self.ops = sorted(ops, key=SENT)
        self.sent: list[float] = list(map(SENT, self.ops))

    @cached_property
    def done(self) -> list[float]:
        return sorted(map(DONE, self.ops))

    def plus(self, ops: list[Row]) -> "Group":
        return Group(self.ops + ops) if ops else self

    def inside(self, start: float, end: float) -> list[Row]:
        return [op for op in self.ops if op[0] >= start and op[1] <= end]

    def touching(self, start: float, end: float) -> list[Row]:
        return [op for op in self.ops if op[1] >= start and op[0] <= end]

    def first_done_after(self, instant: float) -> float:
        """By when one of the requests sent after `instant` has been decided; infinity if there is none."""
        return self._first_done[bisect_right(self.sent, instant)]

    @cached_property
    def _first_done(self) -> list[float]:
        return list(accumulate(map(DONE, reversed(self.ops)), min, initial=math.inf))[::-1]

    def crowd_ends(self, size: int) -> list[float]:
        """Entry i: by when `size` of the requests from the i-th on have been decided."""
        if len(self.ops) < size:
            return []
        latest_first = [-op[1] for op in reversed(self.ops)]
        soonest = latest_first[:size]
        heapify(soonest)
        ends = [-soonest[0]]
        for done in latest_first[size:]:
            heappushpop(soonest, done)
            ends.append(-soonest[0])
        return ends[::-1]


class Timeline:
    """`certain` requests took a slot; `possible` ones may have."""

    def __init__(self, policy: Policy, ops: Iterable[Row]) -> None:
        kinds: tuple[list[Row], ...] = ([], [], [])
        for op in ops:
            kinds[op[2]].append(op)
        admitted, rejected, self.maybe = kinds
        self.admitted = Group(admitted)
        self.rejected: list[Row] = sorted(rejected, key=SENT)
        self.certain = self.admitted.plus(self.rejected if policy.charges_rejections else [])
        self.possible = self.certain.plus(self.maybe)
        # A charged rejection is among the possible takers, but cannot have filled the limiter for itself.
        self.own_slot = int(policy.charges_rejections)

    @cached_property
    def rejected_done(self) -> list[float]:
        return sorted(map(DONE, self.rejected))

    @cached_property
    def reach(self) -> list[int]:
        """For each rejection, how many possible takers were sent before it was done."""
        return list(map(bisect_right, repeat(self.possible.sent), map(DONE, self.rejected)))

    @cached_property
    def hardest(self) -> dict[int, Row]:
        """By reach, the rejection sent last: a limiter only drains, so it is the hardest to explain."""
        return dict(zip(self.reach, self.rejected, strict=True))


def merged(spans: Iterable[Span]) -> Iterator[Span]:
    """The union of spans that come sorted by their start."""
    start = end = -math.inf
    for low, high in spans:
        if low > end:
            if end > -math.inf:
                yield start, end
            start, end = low, high
        elif high > end:
            end = high
    if end > -math.inf:
        yield start, end


def crowded(proof: list[Row], allowed: str) -> Violation:
    span = max(map(DONE, proof)) - min(map(SENT, proof))
    reason = f"{requests_were(len(proof))} admitted within {seconds(span)}; {allowed}"
    return violation("too-many", proof, reason)


def overrun(admitted: Group, limit: int, per: float, spare: int = 0) -> Violation | None:
    """More than m * limit + spare admissions within m windows, for any m. Slow replies cannot hide this."""
    earliest, done = admitted.sent.copy(), admitted.done
    for k in range(limit, len(earliest) - spare):
        due = earliest[k - limit] + per
        if due > earliest[k]:
            earliest[k] = due
            if due > done[k + spare] + TIE:
                first = k
                while earliest[first] > admitted.sent[first]:
                    first -= limit
                allowed = k - first + spare
                proof = admitted.inside(admitted.sent[first], done[k + spare])[: allowed + 1]
                return crowded(proof, f"the limit allows {allowed}")
    return None


def held_until(timeline: Timeline, limit: int, lifetime: float) -> list[float]:
    """By reach, the last instant at which `limit` slots can be held, if each is held for `lifetime`."""
    takers, size = timeline.possible, limit + timeline.own_slot
    until, last = [-math.inf] * size, -math.inf
    lifetime += TIE
    for oldest, newest in zip(takers.done, takers.sent[size - 1 :], strict=False):
        if oldest + lifetime >= newest:
            last = oldest + lifetime
        until.append(last)
    return until


def rejected_early(timeline: Timeline, rejection: Row, limit: int, lifetime: float) -> Violation:
    others = [op for op in timeline.possible.touching(rejection[0] - lifetime, rejection[1]) if op != rejection]
    reason = (
        f"a request was rejected when at most {min(len(others), limit - 1)} of {limit} slots "
        f"had been taken in the last {seconds(lifetime)}"
    )
    return violation("too-few", [*others, rejection], reason)
