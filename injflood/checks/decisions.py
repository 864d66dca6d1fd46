"""What each request says about the limiter: it took a slot, it was refused one, or nobody can tell."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate

from injflood.checks import limiters
from injflood.checks.limiters import ADMITTED, MAYBE, REJECTED
from injflood.checks.view import DONE, OPEN_ENDED, View
from injflood.history import ANSWERED, BREAKER_OPEN, REFUSED, SILENT, UNKNOWN, UNSENT, Record
from injflood.history import REJECTED as REFUSED_BY_LIMIT
from injflood.plan import Limit

Op = tuple[float, float, int, int]
"""Earliest instant, latest instant, kind, and an index into `Decisions.records`."""

# Their rejections are the point of another check, which judges them.
_JUDGED_ELSEWHERE = {"concurrency", "cancel", "budget", "outage", "breaker-restart", "breaker-neighbour"}
_MAY_LOSE_STATE = ("outage", "breaker-restart")
_LARGE = ("soak", "flood", "every-identity")
_LISTINGS = ("tools/list", "server/discover")


def policy_of(limit: Limit) -> limiters.Policy:
    return limiters.Policy(
        limit.algorithm, limit.requests, limit.per, limit.burst, limit.align, limit.rejections_charged, limit.overshoot
    )


class Decisions:
    def __init__(self, view: View) -> None:
        self.view = view
        self.records = view.calls + view.setups
        self.calls: list[Op] = []
        self.replays: list[Op] = []
        """Answers that the declared store gives without asking the limiter."""
        self.doubtful: set[int] = set()
        """Rejections that may have had another cause. They show pressure, but prove no fault."""
        self.rejections: list[Record] = []
        """The requests that were surely refused on their own account, and not with the breaker's code."""
        self.by_other_control: set[int] = set()
        """The ids of rejections that the cap or the budget may have made."""
        tick = view.plan.expect.tick
        self._slack = {worker: tick + error for worker, error in view.clock_error.items()}
        self._tick = tick
        self._read_calls()
        self._excuse_other_controls()

    def setups(self, limit: Limit, listings_charged: bool = False) -> list[Op]:
        """The set-up requests that this limit charges for."""
        if limit.counts == "calls":
            return []
        ops = []
        for index, record in enumerate(self.view.setups, len(self.view.calls)):
            if record.outcome != UNSENT and (limit.counts == "all" or record.method in limit.counts):
                # Only a proxy charges for a notification, and a cache ahead of the limiter may answer a listing.
                sure = ("initialize", *_LISTINGS * listings_charged) if limit.counts == "all" else limit.counts
                charged = record.outcome == ANSWERED and record.method in sure
                ops.append(self._op(index, record, ADMITTED if charged else MAYBE))
        return ops

    @cached_property
    def unserved(self) -> set[int]:
        """Requests without a reply that never reached the provider. No limit was exceeded by them."""
        view = self.view
        lost = (at for at, call in enumerate(view.calls) if call.outcome == UNKNOWN and not view.called_provider(call))
        return set(lost) if view.sees_tags else set()

    def has_room(self, record: Record) -> bool:
        """Whether the declared limits, cap and budget would surely have let the request through."""
        cap = self.view.plan.expect.concurrency
        capped = cap and self.in_flight(record, grace=True) >= cap.requests
        return not capped and not self.budget_may_be_spent(record) and self.limits_have_room(record)

    def limits_have_room(self, record: Record) -> bool:
        view = self.view
        for limit in view.plan.expect.limit:
            cleared = max((h.start for h in view.resets(record.identity) if h.end <= record.sent), default=-math.inf)
            others = [
                self._op(0, other, MAYBE)
                for other in (view.calls if limit.counts == "calls" else self.records)
                if other is not record
                and (limit.is_shared or other.identity == record.identity)
                and (other.done >= cleared or other.outcome in OPEN_ENDED)
                and other.id not in view.replayed_from
                and (limit.rejections_charged or not view.is_refused(other))
            ]
            if 1 not in limiters.unexplained(policy_of(limit), [*others, self._op(1, record, REJECTED)]):
                return False
        return True

    def by_breaker(self, record: Record) -> bool:
        """Whether the breaker surely refused it: by its code, or because nothing else could have."""
        view = self.view
        return record.outcome == BREAKER_OPEN or (
            view.is_refused(record) and view.may_be_breakers(record) and self.has_room(record)
        )

    def breaker_may_be_open(self, record: Record) -> bool:
        return bool(self.view.plan.expect.breaker) and (
            self.may_be_open_from_before(record) or self.reached_threshold(record)
        )

    def reached_threshold(self, record: Record) -> bool:
        """Whether enough other requests may have been rejected by the time this one was decided."""
        breaker = self.view.plan.expect.breaker
        if not breaker:
            return False
        shared = breaker.scope == "global"
        starts = self._possible_rejections.get("" if shared else record.identity, [])
        resets = self.view.resets(None if shared else record.identity)
        cleared = max((hook.start for hook in resets if hook.end <= record.sent), default=-math.inf)
        count = bisect_right(starts, self.view.latest(record)) - bisect_left(starts, cleared)
        count += sum(sent < cleared for sent in self._given_up) if resets else 0
        return count - may_be_rejected(record) >= breaker.after

    def may_be_open_from_before(self, record: Record) -> bool:
        """An earlier run may have left the breaker open, until an answer shows otherwise."""
        view, identity = self.view, record.identity
        is_new = view.plan.starts_fresh(identity) or any(hook.end <= record.sent for hook in view.resets(identity))
        return not is_new and self._first_answered.get(identity, math.inf) > view.latest(record)

    @cached_property
    def _first_answered(self) -> dict[str, float]:
        return {call.identity: call.sent for call in reversed(self.view.calls) if call.outcome == ANSWERED}

    @cached_property
    def _given_up(self) -> list[float]:
        return [record.sent for record in self.records if record.outcome in OPEN_ENDED]

    @cached_property
    def _possible_rejections(self) -> dict[str, list[float]]:
        view, breaker = self.view, self.view.plan.expect.breaker
        starts = defaultdict(list)
        for record in self.records:
            if may_be_rejected(record):
                starts["" if breaker and breaker.scope == "global" else record.identity].append(view.earliest(record))
        return {key: sorted(times) for key, times in starts.items()}

    def _op(self, index: int, record: Record, kind: int) -> Op:
        slack = self._slack.get(record.worker, self._tick)
        return record.sent - slack, math.inf if record.outcome in OPEN_ENDED else record.done + slack, kind, index

    def _read_calls(self) -> None:
        view, add = self.view, self.calls.append
        indexes = {copy.id: 0 for group in view.duplicates for copy in group}
        slack_of, tick, caused = self._slack.get, self._tick, view.provider_calls.get
        unmetered = not view.provider_calls and not view.replayed_from
        for index, record in enumerate(view.calls):
            if record.id in indexes:
                indexes[record.id] = index
            elif record.experiment in _MAY_LOSE_STATE:
                add(self._op(index, record, MAYBE))
                self.rejections += [record] * (record.step == "trip" and record.outcome == REFUSED_BY_LIMIT)
            # The two common cases of _read_one come first, since a history may have millions of them.
            elif unmetered and record.outcome == ANSWERED:
                slack = slack_of(record.worker, tick)
                add((record.sent - slack, record.done + slack, ADMITTED, index))
            elif record.outcome == REFUSED_BY_LIMIT and record.experiment in _LARGE and not caused(record.id):
                slack = slack_of(record.worker, tick)
                add((record.sent - slack, record.done + slack, REJECTED, index))
                self.rejections.append(record)
            else:
                add(self._read_one(index, record))
        for group in view.duplicates:
            self._read_duplicates(group, indexes)

    def _read_one(self, index: int, record: Record) -> Op:
        view = self.view
        earliest, latest, _, _ = self._op(index, record, MAYBE)
        calls = view.provider_calls.get(record.id)
        if calls and record.outcome not in REFUSED:
            admitted_by = calls[0].start + self._tick
            return earliest, admitted_by if earliest < admitted_by < latest else latest, ADMITTED, index
        if record.outcome == ANSWERED:
            from_store = record.id in view.replayed_from or (record.receipt and view.provider_calls)
            return earliest, latest, MAYBE if from_store else ADMITTED, index
        provider_failed = calls and calls[-1].status != 200  # the target may pass a provider's 429 on
        if record.outcome == BREAKER_OPEN or provider_failed or not view.is_refused(record):
            return earliest, latest, MAYBE, index
        if record.outcome == SILENT:
            self.doubtful.add(index)
        if record.experiment not in _JUDGED_ELSEWHERE:
            self.rejections.append(record)
        elsewhere = record.experiment in _JUDGED_ELSEWHERE or (record.experiment, record.step) == (
            "under-threshold",
            "probe",
        )
        return earliest, latest, MAYBE if elsewhere else REJECTED, index

    def _read_duplicates(self, group: list[Record], indexes: dict[int, int]) -> None:
        """One decision serves them all, and it may have been made for any copy that was on its way by then."""
        view, replay = self.view, self.view.plan.expect.replay
        ops = [self._op(indexes[copy.id], copy, MAYBE) for copy in group]
        start = min(ops)[0]
        first = min(group, key=DONE)
        answered = min((copy for copy in group if copy.outcome == ANSWERED), key=DONE, default=None)
        all_known = all(copy.outcome == ANSWERED or view.is_refused(copy) for copy in group)
        charged = any(limit.rejections_charged for limit in view.plan.expect.limit)
        for copy, op in zip(group, ops, strict=True):
            is_fresh = copy.receipt and copy.id not in view.replayed_from
            if copy is answered or is_fresh or (copy is first and all_known):
                _, latest, kind, _ = self._read_one(op[3], copy)
                self.calls.append((start, latest, kind, op[3]))
            elif copy.outcome != ANSWERED:
                self.calls += [op] * (charged or copy.outcome == BREAKER_OPEN or not view.is_refused(copy))
            elif replay and (copy.receipt or (op[1] < start + replay.ttl and not view.called_provider(copy))):
                self.replays.append(op)
            else:
                self.calls.append(op)

    def _excuse_other_controls(self) -> None:
        plan = self.view.plan
        cap, budget = plan.expect.concurrency, plan.expect.budget
        if not (cap or budget or plan.expect.breaker):
            return
        for at, (earliest, latest, kind, index) in enumerate(self.calls):
            if kind != REJECTED:
                continue
            record = self.records[index]
            if (cap and self.in_flight(record) >= cap.requests) or self.budget_may_be_spent(record):
                self.by_other_control.add(record.id)
                self.calls[at] = earliest, latest, MAYBE, index
            elif self.view.may_be_breakers(record) and self.breaker_may_be_open(record):
                self.calls[at] = earliest, latest, MAYBE, index
            elif cap and self.in_flight(record, grace=True) >= cap.requests:
                self.doubtful.add(index)
        self.rejections = [record for record in self.rejections if record.id not in self.by_other_control]

    def in_flight(self, record: Record, grace: bool = False) -> int:
        """How many others may have held a place under the cap. A place may be freed a moment after its reply."""
        view, cap = self.view, self.view.plan.expect.concurrency
        assert cap
        starts, ends = self._places.get("" if cap.scope == "global" else record.identity, ([], []))
        ended = bisect_left(ends, view.earliest(record) - (view.plan.run.margin if grace else 0))
        return bisect_right(starts, view.latest(record)) - ended - (not view.is_refused(record))

    @cached_property
    def _places(self) -> dict[str, tuple[list[float], list[float]]]:
        view, cap = self.view, self.view.plan.expect.concurrency
        assert cap
        places = {}
        for key, calls in _by(view.calls, lambda call: "" if cap.scope == "global" else call.identity).items():
            held = [call for call in calls if not view.is_refused(call)]
            places[key] = sorted(map(view.earliest, held)), sorted(map(self._place_freed, held))
        return places

    def _place_freed(self, record: Record) -> float:
        if record.outcome not in OPEN_ENDED:
            return self.view.latest(record)
        calls = self.view.provider_calls.get(record.id)
        return max(self.view.latest(record), calls[-1].end) if calls else math.inf

    def budget_may_be_spent(self, record: Record) -> bool:
        view, budget = self.view, self.view.plan.expect.budget
        if not budget or not view.provider_calls:
            return bool(budget)
        starts, totals, longest, dearest = self._spending.get(
            "" if budget.scope == "global" else record.identity, ([], [0.0], 0.0, 0.0)
        )
        since = bisect_left(starts, view.earliest(record) - budget.per - longest - self._tick)
        # A target may refuse the request that would cross the budget.
        return totals[bisect_right(starts, view.latest(record))] - totals[since] + dearest >= budget.amount

    @cached_property
    def _spending(self) -> dict[str, tuple[list[float], list[float], float, float]]:
        view, budget = self.view, self.view.plan.expect.budget
        assert budget
        spending = {}
        for key, calls in _by(view.calls, lambda call: "" if budget.scope == "global" else call.identity).items():
            paid = [(r, c) for r in calls for c in view.provider_calls.get(r.id, ())]
            costs = [budget.cost(call.input_tokens, call.output_tokens) for _, call in paid]
            longest = max((view.latest(request) - view.earliest(request) for request, _ in paid), default=0.0)
            starts = [view.earliest(request) for request, _ in paid]
            spending[key] = starts, [0.0, *accumulate(costs)], longest, max(costs, default=0.0)
        return spending


def may_be_rejected(record: Record) -> bool:
    """Whether a breaker may have counted it. A rejection in a form that the plan does not know is an error."""
    return record.outcome not in (ANSWERED, BREAKER_OPEN, UNSENT)


def _by(records: list[Record], key: Callable[[Record], str]) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return groups
