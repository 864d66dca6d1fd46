"""Read how long each request took to reach the provider as evidence about a limiter that queues.

A request that waited becomes two ops: a rejection a little before it reached the provider, when the limiter must
still have been full, and an admission from that instant on. How much before is the request's grace.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import islice
from statistics import median

from injflood.checks import limiters
from injflood.checks.decisions import Decisions, Op
from injflood.checks.limiters import ADMITTED, MAYBE, REJECTED
from injflood.checks.limiters.backlog import JUST_AFTER
from injflood.checks.quotas import Quotas, Reading
from injflood.checks.view import OPEN_ENDED
from injflood.history import ANSWERED, CANCELLED, UNKNOWN, Record
from injflood.plan import Limit

_LONGEST_STALL = 3.0
"""No busy machine is taken to hold a request up for longer than this."""
_TIMER = 0.002
_SAMPLES = 2000

Graces = Mapping[int, float]
"""By the index of a request."""


class Waits:
    def __init__(self, decisions: Decisions, limits: Sequence[Limit]) -> None:
        """`limits` stand in the places of the plan's, and at least one of them has a queue."""
        self.decisions, self.reading, self._view = decisions, Reading(tuple(limits)), decisions.view
        self._slot = min(_seconds_between_slots(limit) for limit in limits if limit.queue)

    @cached_property
    def travel(self) -> float:
        """How long a request that does not wait may take to reach the provider, as the run saw it."""
        view, firsts = self._view, dict[tuple[str, str], float]()
        for record in view.calls:
            if (key := (record.experiment, record.identity)) not in firsts:
                firsts[key] = self._reached(record) - record.sent
        # An experiment starts on an idle quota, and the way back has no queue.
        usual = [delay for delay in firsts.values() if delay < math.inf] or [0.0]
        answers = islice((each for each in view.calls if each.outcome == ANSWERED), _SAMPLES)
        back = [each.done - call.end for each in answers if (call := view.meter.main_call(each))]
        spread = 1.5 * _high(back) if back else _high(usual) - min(usual) + median(usual) / 2
        return median(usual) + max(spread, 0.0) + max(view.clock_error.values(), default=0.0)

    @cached_property
    def grace(self) -> float:
        """What a request is allowed at first, for its way and for a timer that is late."""
        return max(self.travel + _TIMER, min(self._slot / 50, 1.0)) + self._view.plan.expect.tick

    @property
    def firm_grace(self) -> float:
        """A longer delay is a wait for certain."""
        return max(_LONGEST_STALL, 4 * self.grace, self._slot / 50)

    @cached_property
    def held_until(self) -> dict[int, float]:
        """By index: when each request that may have waited reached the provider, or was given up."""
        records, grace = self.decisions.records, self.grace
        slow = (op for op in self.decisions.calls if op[2] == ADMITTED and op[1] - op[0] > grace)
        reached = ((op[3], self._reached(records[op[3]])) for op in slow)
        held = {index: at for index, at in reached if grace < at - records[index].sent < math.inf} | self._given_up()
        return {index: at for index, at in held.items() if not self._outlasted_its_quota(records[index], at)}

    def quotas(self, grace: float, graces: Graces | None = None) -> Quotas:
        """`graces` has the requests that are allowed more than `grace`."""
        decisions, graces = copy(self.decisions), graces or {}
        records = decisions.records = list(decisions.records)
        waits: dict[int, Op] = {}
        for index, until in self.held_until.items():
            at = until - graces.get(index, grace)
            if at > records[index].sent:
                waits[index] = at, at, REJECTED, len(records)
                records.append(records[index])
        # A queue is still full for a moment after a slot has come back.
        calls = [
            (op[0] - graces.get(op[3], grace), *op[1:]) if op[2] == REJECTED else op for op in self.decisions.calls
        ]
        places = [place for place, limit in enumerate(self.reading.limits) if limit.queue]
        decisions.queued = {place: _split(calls, waits) for place in places}
        if len(places) > 1:
            decisions.queued = self._share_out(decisions, calls, waits)
        return Quotas(decisions, self.reading)

    def index_of(self, record: Record) -> int:
        return self._indexes[record.id]

    @cached_property
    def _indexes(self) -> dict[int, int]:
        return {record.id: index for index, record in enumerate(self._view.calls)}

    def _reached(self, record: Record) -> float:
        """Infinite where that is not known. Without the meter, the answer stands for the provider call."""
        view = self._view
        if calls := view.provider_calls.get(record.id):
            # A request whose connection broke may have been held up on its way, and not in the queue.
            was_lost = record.outcome == UNKNOWN and record.code != "timeout" and calls[0].start > record.done
            return math.inf if was_lost or record.outcome == CANCELLED else calls[0].start
        is_plain = record.outcome == ANSWERED and not view.provider_calls and record.tag not in view.copies
        return record.done if is_plain else math.inf

    def _outlasted_its_quota(self, record: Record, until: float) -> bool:
        """A request whose reply was lost may still wait when a hook clears the limiter."""
        hooks = self._view.resets(record.identity) + self._view.losses_of_state
        return record.outcome in OPEN_ENDED and any(record.sent < hook.end and hook.start < until for hook in hooks)

    def _given_up(self) -> dict[int, float]:
        """Requests that were still waiting when we gave up. A lost one is overtaken, or alone in its experiment."""
        view, records = self._view, self.decisions.records
        candidates = {
            index: record
            for _, _, _, index in self.decisions.calls
            if (record := records[index]).outcome in OPEN_ENDED
            and (record.outcome == CANCELLED or record.code == "timeout")
            and record.tag not in view.copies
            and not view.effects(record.experiment).may_lose_state
            and all(call.start > record.done for call in view.caused_by([record]))
            and (record.outcome == CANCELLED or not view.called_provider(record))
        }
        if len(candidates) < 2 or not view.sees_tags:
            return {}
        served = defaultdict(list)
        for record in view.paid_calls:
            served[record.experiment, record.identity].append((record.sent, view.provider_calls[record.id][0].start))
        kept = {
            index: record.done
            for index, record in candidates.items()
            if not any(
                record.sent < sent and at < record.done for sent, at in served[record.experiment, record.identity]
            )
        }
        company = Counter(records[index].experiment for index in kept)
        return {index: done for index, done in kept.items() if company[records[index].experiment] > 1}

    def _share_out(self, decisions: Decisions, calls: list[Op], waits: dict[int, Op]) -> dict[int, list[Op]]:
        """A request took its slot at the end of its wait only in the last queue that held it."""
        unexplained: dict[int, set[int]] = {}
        for place, ops in decisions.queued.items():
            alone, limit = copy(decisions), self.reading.limits[place]
            alone.queued = {0: ops}
            stretches = Quotas(alone, replace(self.reading, limits=(limit,))).stretches
            unexplained[place] = {index for each in stretches for index in limiters.unexplained(limit.policy, each.ops)}

        def own(place: int) -> dict[int, Op]:
            others = [indexes for other, indexes in unexplained.items() if other != place]
            return {index: wait for index, wait in waits.items() if all(wait[3] in indexes for indexes in others)}

        return {place: _split(calls, own(place)) for place in unexplained}


def _split(calls: list[Op], waits: dict[int, Op]) -> list[Op]:
    narrowed = [
        (waits[op[3]][0] + JUST_AFTER, *op[1:]) if op[3] in waits and op[2] in (ADMITTED, MAYBE) else op for op in calls
    ]
    return narrowed + list(waits.values())


def _seconds_between_slots(limit: Limit) -> float:
    return limit.per if limit.behaviour not in ("token-bucket", "sliding-counter") else limit.per / limit.requests


def _high(values: list[float]) -> float:
    return sorted(values)[int(0.9 * len(values))]
