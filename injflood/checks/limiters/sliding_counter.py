"""Sliding counter: the slots of this window, plus those of the last one in proportion to what is left.

With N(t) slots taken by t, the weighted count at a fraction f of a window that starts at u is
N(t) - (1 - f) * N(u - per) - f * N(u). Rounded down, it admits while under the limit; rounded up, it
rejects once over the limit less one. Between the two, either answer fits.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from heapq import heappop, heappush
from operator import add

from . import search
from .model import ADMITTED, REJECTED, TIE, Gap, Move, Policy, Row, Violation
from .timeline import SENT, Timeline, held_until, overrun, rejected_early
from .windows import Clash, Spans, Window, enter, misfit

# How many ranges of the clock's phase are tried before the history is taken to fit.
PHASE_BUDGET = 200
_PARTS_OF_A_WINDOW = 32

# What is known of a window: it opened on an empty limiter, it follows one that did, or nothing.
FIRST, SECOND, ANY = range(3)


def step(policy: Policy, window: Window, move: Move) -> Iterator[tuple[Window, list[Gap]]]:
    for now, gaps in enter(window, move.at, policy.per, remembers=True):
        assert now.anchor is not None
        end = (now.number + 1) * policy.per
        if move.answer == REJECTED:
            if now.taken + now.previous < policy.requests:
                return  # Later windows hold even less.
            if now.taken < policy.requests:
                weight = (policy.requests - 1 - now.taken) / now.previous
                gaps.append(Gap(move.at, now.anchor, end - weight * policy.per))
        elif move.answer == ADMITTED:
            if now.taken >= policy.ceiling:
                continue
            if now.previous:
                weight = (policy.ceiling - now.taken) / now.previous
                gaps.append(Gap(now.anchor, move.at, weight * policy.per - end))
        yield now._replace(taken=now.taken + move.takes_slot), gaps


def fits(policy: Policy, ops: list[Row]) -> bool:
    return any(search.fits(policy, ops, step, Window(align)) for align in policy.aligns)


def full_until(policy: Policy, timeline: Timeline) -> list[float]:
    return held_until(timeline, policy.requests, 2 * policy.per)


def too_few(policy: Policy, timeline: Timeline, rejection: Row) -> Violation:
    return rejected_early(timeline, rejection, policy.requests, 2 * policy.per)


def bound(policy: Policy, timeline: Timeline) -> Violation | None:
    if not timeline.admitted.ops:
        return None
    if found := overrun(timeline.admitted, policy.ceiling, policy.per, spare=policy.ceiling):
        return found
    counter, clashes = _Counter(policy, timeline), []
    for align in policy.aligns:
        ruled_out = counter.on_the_clock() if align == "clock" else counter.from_first_request()
        if not ruled_out:
            return None
        clashes += ruled_out
    return misfit(policy, timeline, clashes)


class _Counter:
    """Tries window starts, a range at a time, against the least and the most that the count can be."""

    def __init__(self, policy: Policy, timeline: Timeline) -> None:
        self.policy, self.timeline, self.ceiling = policy, timeline, policy.ceiling
        # The fewest slots taken before the k-th admission.
        self.before = list(range(len(timeline.admitted.ops)))
        if policy.charges_rejections:
            charged = [bisect_left(timeline.rejected_done, sent - TIE) for sent in timeline.admitted.sent]
            self.before = list(map(add, self.before, charged))
        self.rejections = sorted(timeline.hardest.items(), key=lambda item: item[1][0])
        self.rejected_at = [op[0] for _, op in self.rejections]
        self.busy = sorted(timeline.admitted.done + self.rejected_at)

    def clash(self, low: float, high: float, age: int, stride: int = 1) -> Clash | None:
        """Why no window can start in [low, high], from every `stride`-th request in it."""
        timeline, per, limit = self.timeline, self.policy.per, self.ceiling
        low, high = low - TIE, high + TIE
        rounds_up, rounds_down = self.policy.rounds == "up", self.policy.rounds == "down"
        end, since = low + per, low if age == FIRST else low - per

        sent, done, before = timeline.certain.sent, timeline.admitted.done, self.before
        older = bisect_right(sent, high - (2 * per if age == SECOND else per))
        old = older if age == FIRST else bisect_right(sent, high)
        if not self.policy.charges_rejections:  # No window holds more than the limit.
            old = min(old, older + limit)
        slope = (old - older) / per
        for k in range(bisect_left(done, end) - 1, bisect_left(before, old) - 1, -stride):
            if before[k] - old >= limit or before[k] - older - slope * (done[k] - low) > limit - rounds_up:
                return Clash(since, done[k])

        done, limit = timeline.possible.done, self.policy.requests + timeline.own_slot
        older, old = bisect_left(done, low - per), bisect_left(done, low)
        slope = (old - older) / per
        first, last = bisect_right(self.rejected_at, high), bisect_left(self.rejected_at, end)
        for reach, op in self.rejections[first:last:stride]:
            if (reach - older < limit or reach - older - slope * (op[0] - high) < limit - 1 + rounds_down) and op[
                1
            ] < end:
                return Clash(since, op[1], op)
        return None

    def from_first_request(self) -> list[Clash]:
        """Windows follow on from the first request, and start afresh at a request after an empty one."""
        per, certain = self.policy.per, self.timeline.certain
        requests = Spans.during(self.timeline.possible)
        first = requests.within(-math.inf, certain.done[0] + TIE)
        starts = [(low, high, FIRST) for low, high in first]
        seen, splits, pushed = [-math.inf] * 3, 0, (-math.inf, -math.inf)
        clashes: list[Clash] = []
        while starts:
            low, high, age = heappop(starts)
            if high <= seen[age]:
                continue
            low = max(low, seen[age])
            # A wide range blurs the count too much to rule anything out.
            if high - low > per / _PARTS_OF_A_WINDOW and (splits := splits + 1) < PHASE_BUDGET:
                heappush(starts, (middle := low + 0.99 * per / _PARTS_OF_A_WINDOW, high, age))
                high = middle
            seen[age] = high
            if clash := self.clash(low, high, age):
                clashes.append(clash)
                continue
            busy_by = certain.first_done_after(high + TIE) + TIE
            if busy_by == math.inf:
                return []
            # Thousands of starts lead to the same requests after an idle spell, and each needs trying only once.
            if not pushed[0] <= low + per <= pushed[1]:
                pushed = (low + per, low + per)
            for span in requests.within(pushed[1], busy_by):  # None, unless this window can be empty.
                heappush(starts, (*span, FIRST))
            pushed = (pushed[0], max(pushed[1], busy_by))
            if any(requests.within(low, high + per)) or self._rejected_in(low, high + per):
                heappush(starts, (low + per, high + per, min(age + 1, ANY)))
        return clashes

    def _rejected_in(self, start: float, end: float) -> bool:
        """On Redis even a rejection keeps the windows following on."""
        return bisect_right(self.timeline.rejected, end, key=SENT) > bisect_left(self.timeline.rejected_done, start)

    def on_the_clock(self) -> list[Clash]:
        """Halve the range of phases until one phase fits, or every range is ruled out."""
        per, first = self.policy.per, self.timeline.admitted.sent[0]
        ranges = [(first - quarter * per / 4, first - (quarter - 1) * per / 4) for quarter in range(1, 5)]
        clashes: list[Clash] = []
        for _ in range(PHASE_BUDGET):
            if not ranges:
                return clashes
            low, high = ranges.pop()
            middle = (low + high) / 2
            if clash := self._phase_clash(low, high):
                clashes.append(clash)
            elif self._phase_clash(middle, middle):
                ranges += [(low, middle), (middle, high)]
            else:
                break
        return []

    def _phase_clash(self, low: float, high: float) -> Clash | None:
        per = self.policy.per
        # A wide range blurs the count by this many slots, so looking at each request would gain nothing.
        stride = max(1, int(self.policy.requests * (high - low) / per / 2))
        number = 0
        while True:
            upcoming = bisect_left(self.busy, low + number * per)
            if upcoming == len(self.busy):
                return None
            number = max(number, int((self.busy[upcoming] - low) / per))  # Skip the idle windows.
            if clash := self.clash(low + number * per, high + number * per, ANY, stride):
                return clash
            number += 1
