"""What each request says about the limiter: it took a slot, it was refused one, or nobody can tell."""

from functools import cached_property

from injflood.checks.attribution import LIMIT, Attribution, Chance
from injflood.checks.limiters import ADMITTED, MAYBE, REJECTED
from injflood.checks.view import DONE, View
from injflood.history import ANSWERED, BREAKER_OPEN, BUSY, REFUSED, SILENT, UNKNOWN, UNSENT, Record
from injflood.history import REJECTED as REFUSED_BY_LIMIT
from injflood.history.marks import RPC_BATCH_STEP
from injflood.plan import Limit

Op = tuple[float, float, int, int]
"""Earliest instant, latest instant, kind, and an index into `Decisions.records`."""

_LISTINGS = ("tools/list", "server/discover")


class Decisions:
    def __init__(self, view: View, causes: Attribution) -> None:
        self.view, self.causes = view, causes
        self.records = view.calls + view.setups
        self.calls: list[Op] = []
        self.replays: list[Op] = []
        """Answers that the declared store gives without asking the limiter."""
        self.queued: dict[int, list[Op]] = {}
        """By the place of a limit with a queue: `calls` as that limit met them, with their waits as rejections."""
        self.doubtful: set[int] = set()
        """Rejections that may have had another cause. They show pressure, but prove no fault."""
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
                sure = (
                    ("initialize", *(_LISTINGS if listings_charged else ())) if limit.counts == "all" else limit.counts
                )
                charged = record.outcome == ANSWERED and record.method in sure
                ops.append(self._op(index, record, ADMITTED if charged else MAYBE))
        return ops

    @cached_property
    def unserved(self) -> set[int]:
        """Requests without a reply that never reached the provider. No limit was exceeded by them."""
        view = self.view
        lost = (at for at, call in enumerate(view.calls) if call.outcome == UNKNOWN and not view.called_provider(call))
        return set(lost) if view.sees_tags else set()

    def _op(self, index: int, record: Record, kind: int) -> Op:
        return *self.view.span(record), kind, index

    def _read_calls(self) -> None:
        view, add = self.view, self.calls.append
        indexes = {copy.id: 0 for group in view.duplicates for copy in group}
        slack_of, tick, caused = self._slack.get, self._tick, view.provider_calls.get
        unmetered = not view.provider_calls and not view.replayed_from
        plain = {name for name in view.problems if not view.effects(name).judges_refusals}
        unreliable = {name for name in view.problems if view.effects(name).may_lose_state}
        for index, record in enumerate(view.calls):
            if record.id in indexes:
                indexes[record.id] = index
            elif record.experiment in unreliable:
                add(self._op(index, record, MAYBE))
            elif record.step == RPC_BATCH_STEP:
                add(self._read_one(index, record))
            # The two common cases of _read_one come first, since a history may have millions of them.
            elif unmetered and record.outcome == ANSWERED:
                slack = slack_of(record.worker, tick)
                add((record.sent - slack, record.done + slack, ADMITTED, index))
            elif record.outcome == REFUSED_BY_LIMIT and record.experiment in plain and not caused(record.id):
                slack = slack_of(record.worker, tick)
                add((record.sent - slack, record.done + slack, REJECTED, index))
            else:
                add(self._read_one(index, record))
        for group in view.duplicates:
            self._read_duplicates(group, indexes)

    def _read_one(self, index: int, record: Record) -> Op:
        view = self.view
        earliest, latest, _, _ = self._op(index, record, MAYBE)
        calls = view.provider_calls.get(record.id)
        if calls and record.outcome not in REFUSED:
            if record.outcome != ANSWERED and view.effects(record.experiment).causes_errors:
                return earliest, latest, MAYBE, index  # A target may give back the slot of a call that broke.
            admitted_by = calls[0].start + self._tick
            return earliest, admitted_by if earliest < admitted_by < latest else latest, ADMITTED, index
        if record.outcome == ANSWERED:
            from_store = record.id in view.replayed_from or (record.receipt and view.provider_calls)
            return earliest, latest, MAYBE if from_store else ADMITTED, index
        provider_failed = calls and calls[-1].failed  # the target may pass a provider's 429 on
        if record.outcome == BREAKER_OPEN or provider_failed or not view.is_refused(record):
            return earliest, latest, MAYBE, index
        if record.outcome == SILENT:
            self.doubtful.add(index)
        judged = view.effects(record.experiment).judges_refusals
        # A batch may be refused whole, although there is room for a part of it.
        is_open = judged in (True, record.step) or record.step == RPC_BATCH_STEP
        return earliest, latest, MAYBE if is_open else REJECTED, index

    def _read_duplicates(self, group: list[Record], indexes: dict[int, int]) -> None:
        """One decision serves them all, and it may have been made for any copy that was on its way by then."""
        view, replay = self.view, self.view.plan.expect.replay
        ops = [self._op(indexes[copy.id], copy, MAYBE) for copy in group]
        start = min(ops)[0]
        first = min(group, key=lambda copy: (copy.outcome == BUSY, copy.done))
        answered = min((copy for copy in group if copy.outcome == ANSWERED), key=DONE, default=None)
        all_known = all(copy.outcome in (ANSWERED, BUSY) or view.is_refused(copy) for copy in group)
        limits = view.plan.expect.limit
        # A copy that one limit rejects may have taken a slot of another, unless the store answered it.
        is_chained = len(limits) > 1 and not (replay and replay.rejections and view.is_refused(first))
        charged = is_chained or any(limit.rejections_charged for limit in limits)
        oldest_running = 0
        for copy, op in zip(group, ops, strict=True):
            while ops[oldest_running][1] < op[0]:
                oldest_running += 1
            if copy is answered or (copy is first and all_known):
                self.calls.append((start, *self._read_one(op[3], copy)[1:]))
            elif copy.receipt and copy.id not in view.replayed_from:  # A new decision, as after the entry expired.
                self.calls.append((min(ops[oldest_running][0], op[0]), *self._read_one(op[3], copy)[1:]))
            elif copy.outcome == BUSY and replay:
                self.replays.append(op)
            elif copy.outcome != ANSWERED:
                if charged or copy.outcome == BREAKER_OPEN or not view.is_refused(copy):
                    self.calls.append(op)
            elif replay and (copy.receipt or (op[1] < start + replay.ttl and not view.called_provider(copy))):
                self.replays.append(op)
            else:
                self.calls.append(op)

    def _excuse_other_controls(self) -> None:
        if not self.causes.refusers.keys() - {LIMIT}:
            return
        for at, (earliest, latest, kind, index) in enumerate(self.calls):
            if kind != REJECTED:
                continue
            record = self.records[index]
            chance = self.causes.of_others(record, LIMIT)
            if chance == Chance.SLIGHT:
                self.doubtful.add(index)
            elif chance:
                self.calls[at] = earliest, latest, MAYBE, index
