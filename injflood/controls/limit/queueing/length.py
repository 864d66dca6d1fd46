"""How many requests a queue holds: the most that surely waited at once, and the fewest beside which one was refused."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from statistics import median
from typing import NamedTuple

from injflood.checks.decisions import Op
from injflood.checks.limiters import ADMITTED, REJECTED
from injflood.checks.quotas import Quotas, Stretch
from injflood.controls.limit.queueing.waits import Waits
from injflood.history import Record
from injflood.plan import Limit


class Waiter(NamedTuple):
    """It was surely in the queue from `start` to `end`."""

    start: float
    end: float
    record: Record


class Refusal(NamedTuple):
    """At most `waiting` others were in the queue when one of `records` was rejected."""

    waiting: int
    records: list[Record]


class Length:
    def __init__(self, waits: Waits, quotas: Quotas, limit: Limit) -> None:
        self._waits = waits
        self._decisions, self._view = quotas.decisions, quotas.decisions.view
        self.longest_grace = waits.firm_grace
        self._doubtful = quotas.maybe_not_by(limit)
        self.quotas = list(quotas.by_quota(limit, quotas.ops_of(limit)))

    @cached_property
    def largest_crowd(self) -> list[Record]:
        """The most that surely waited at once."""
        return max((_most_at_once(self.waiters(quota)) for quota in self.quotas), key=len, default=[])

    @cached_property
    def soonest_refusal(self) -> Refusal | None:
        refusals = (each for quota in self.quotas for each in self._refusals(quota))
        return min(refusals, key=lambda each: each.waiting, default=None)

    def proves_more_than(self, places: int) -> bool:
        """A slow target makes requests look as if they waited, so one crowd proves this only if it waited long."""
        if len(self.largest_crowd) <= places:
            return False
        firm = self._waits.firm_grace
        steps: dict[tuple[int, str, str], list[Waiter]] = defaultdict(list)
        for number, quota in enumerate(self.quotas):
            waiters = self.waiters(quota)
            if len(_most_at_once([Waiter(start + firm, end - firm, each) for start, end, each in waiters])) > places:
                return True
            for waiter in waiters:
                steps[number, waiter.record.experiment, waiter.record.step].append(waiter)
        crowded = sum(len(_most_at_once(self._behind_rejections(each))) > places for each in steps.values())
        return crowded > 1 and not (self.soonest_refusal and self.soonest_refusal.waiting <= places)

    def waiters(self, quota: Stretch) -> list[Waiter]:
        records, travel = self._decisions.records, self._waits.travel
        waits = (op for op in quota.ops if op[2] == REJECTED and self._is_wait(op))
        return [Waiter(records[op[3]].sent + travel, op[0], records[op[3]]) for op in waits]

    def rejections(self, quota: Stretch) -> list[Record]:
        """Those that only this limit can have made, when nothing from before the run can still have waited."""
        first_served = min((op[1] for op in quota.ops if op[2] == ADMITTED), default=math.inf)
        settled = 0.0 if quota.surely_new else min(first_served, self._view.plan.expect.longest_wait)
        own = (op for op in quota.ops if op[2] == REJECTED and not self._is_wait(op))
        records = (self._decisions.records[op[3]] for op in own if op[3] not in self._doubtful)
        return sorted((record for record in records if record.sent >= settled), key=lambda record: record.sent)

    def may_have_left(self, quota: Stretch, rejection: Record, due: float) -> bool:
        """Whether any request was admitted between the two. Its wait may have been too short to stand out."""
        since = self._view.earliest(rejection)
        return any(op[2] == ADMITTED and op[1] >= since and op[0] <= due for op in quota.ops)

    def _is_wait(self, op: Op) -> bool:
        return op[3] >= len(self._waits.decisions.records)

    def _behind_rejections(self, waiters: list[Waiter]) -> list[Waiter]:
        """The rejections of the same step show how long the target then took to look at a request."""
        step = self._view.of(waiters[0].record.experiment, waiters[0].record.step)
        took = [call.done - call.sent for call in step if self._view.is_refused(call)]
        delay = min(median(took), self._waits.firm_grace) if took else 0.0
        return [Waiter(max(start, each.sent + delay), end, each) for start, end, each in waiters]

    def _refusals(self, quota: Stretch) -> Iterator[Refusal]:
        """A queue may drop its oldest request. But of rejections that overlap, the last left only others waiting."""
        view, records = self._view, self._decisions.records
        others = [op for op in quota.ops if op[2] != REJECTED and not self._is_wait(op)]
        starts = sorted(min(op[0], view.span(records[op[3]])[0]) for op in others)
        ends = sorted(op[1] for op in others)
        for group in self._overlapping(self.rejections(quota)):
            first, last = view.span(group[-1])[0], max(view.span(each)[1] for each in group)
            instants = [first, *starts[bisect_left(starts, first) : bisect_right(starts, last)]]
            yield Refusal(max(bisect_right(starts, at) - bisect_left(ends, at) for at in instants), group)

    def _overlapping(self, rejections: list[Record]) -> Iterator[list[Record]]:
        group: list[Record] = []
        end = -math.inf
        for record in rejections:
            if group and self._view.earliest(record) > end:
                yield group
                group = []
            group.append(record)
            end = max(end, self._view.latest(record))
        yield from [group] if group else []


def _most_at_once(waiters: list[Waiter]) -> list[Record]:
    waiters = [waiter for waiter in waiters if waiter.start <= waiter.end]
    starts, ends = sorted(each.start for each in waiters), sorted(each.end for each in waiters)
    peak = max(starts, key=lambda at: bisect_right(starts, at) - bisect_left(ends, at), default=0.0)
    return [each.record for each in waiters if each.start <= peak <= each.end]
