"""Where windows may start: the part that the fixed window and the sliding counter share."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .model import TIE, Align, Gap, Kind, Policy, Row, Violation, requests_were, seconds, violation
from .search import PHASE
from .timeline import Group, Span, Timeline, merged


class Window(NamedTuple):
    """The current window opened `number` windows after the unknown instant `anchor`."""

    align: Align
    anchor: int | None = None
    number: int = 0
    taken: int = 0
    previous: int = 0

    def holds(self, at: int, per: float) -> list[Gap]:
        assert self.anchor is not None
        return [Gap(self.anchor, at, -self.number * per), Gap(at, self.anchor, (self.number + 1) * per)]

    def later(self, windows: int) -> "Window":
        previous = self.taken if windows == 1 else 0
        return Window(self.align, self.anchor, self.number + windows, 0, previous)


def enter(window: Window, at: int, per: float, remembers: bool) -> Iterator[tuple[Window, list[Gap]]]:
    """Each window in which the next request can fall. A limiter that `remembers` weighs the previous one."""
    if window.anchor is None:
        first = Window(window.align, PHASE if window.align == "clock" else at)
        yield first, first.holds(at, per)
        return
    yield window, window.holds(at, per)
    if remembers:
        yield window.later(1), window.later(1).holds(at, per)
    # A window with slots in it is remembered through the next one.
    skipped = 2 if remembers and (window.taken or window.align == "clock") else 1
    if window.align == "first-request":
        yield Window(window.align, at), [Gap(window.anchor, at, -(window.number + skipped) * per)]
        return
    while True:  # The search stops asking once a window starts too late for the request.
        yield window.later(skipped), window.later(skipped).holds(at, per)
        skipped += 1


class Spans:
    """A set of instants."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.spans = list(spans)
        self.ends = [end for _, end in self.spans]

    @classmethod
    def during(cls, group: Group) -> "Spans":
        spans = merged(zip(group.sent, group.done, strict=True))  # Sorted apart, the union is the same.
        return cls((start - TIE, end + TIE) for start, end in spans)

    def within(self, low: float, high: float) -> Iterator[Span]:
        if low > high:
            return
        for i in range(bisect_left(self.ends, low), len(self.spans)):
            start, end = self.spans[i]
            if start > high:
                return
            yield max(start, low), min(end, high)


class Clash(NamedTuple):
    """What rules out some window starts: the slots taken in [start, end], and perhaps a rejection."""

    start: float
    end: float
    rejection: Row | None = None


def misfit(policy: Policy, timeline: Timeline, clashes: list[Clash]) -> Violation:
    """The violation in which `clashes` together rule out every placement of the windows."""
    spans = Spans(merged(sorted(clash[:2] for clash in clashes)))
    takers = [op for op in timeline.certain.ops if any(spans.within(op[0], op[1]))]
    rejections = {clash.rejection for clash in clashes if clash.rejection}
    count = "the weighted count" if policy.algorithm == "sliding-counter" else "the count"
    kind: Kind = "too-few" if rejections else "too-many"
    reason = f"wherever the {seconds(policy.per)} windows can start, "
    if rejections:
        reason += f"a request was rejected with {count} under {policy.requests}"
        if not all(clash.rejection for clash in clashes):
            reason += f", or admitted with it at {policy.ceiling}"
    else:
        span = max((op[1] for op in takers), default=math.inf) - min((op[0] for op in takers), default=0)
        verb = "counted" if policy.charges_rejections else "admitted"
        reason = (
            f"{requests_were(len(takers))} {verb} within {seconds(span)}, and {reason}"
            f"{count} goes over {policy.ceiling}"
        )
    return violation(kind, [*takers, *rejections], reason)
