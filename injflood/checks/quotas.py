"""Lay a history's decisions out by quota, and hold them against one reading of the limits.

The declared reading gives the failures. A rival reading describes a known defect: if it fits a history
that the declared one does not, that is the likely cause, and if it cannot fit, the run was hard enough.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from injflood.checks import limiters
from injflood.checks.decisions import Decisions, Op
from injflood.checks.limiters import ADMITTED, MAYBE, REJECTED, Policy, Violation
from injflood.checks.view import OPEN_ENDED
from injflood.history import CALL, REFUSED, Record
from injflood.history.marks import OTHER_TOOL_STEP, RPC_BATCH_STEP
from injflood.plan import Limit

_MOST_OPS_FOR_A_RIVAL = 20_000
_MOST_STRETCHES_FOR_A_RIVAL = 60
_EARLIER_TRAFFIC = -1
_JUST_AFTER = 1e-5
BREACH_CHECKS = (
    *("limit.too-many", "limit.too-few", "limit.atomic", "limit.shared", "limit.survives-reconnect"),
    *("limit.neighbour", "limit.tools", "limit.recovers", "limit.window", "limit.rejections", "replay.no-slot"),
    *("limit.shapes", "limit.batch"),
)
"""One of these fails for a breach, which leaves the other checks of its stretch undecided."""


@dataclass(frozen=True)
class Reading:
    limits: tuple[Limit, ...]
    replays_take_slots: bool = False
    """The first answers take the slots, replays or not."""
    replays_are_admissions: bool = False
    reconnect_refills: bool = False
    split_by: Literal["", "replica", "connection"] = ""
    """Each of these has a counter of its own."""
    only: Limit | None = None
    """The one limit that `reconnect_refills` and `split_by` are about, where that is not all of them."""
    leaks: bool = False
    """An admission that follows a rejection, or that begins a step which then meets one, may have slipped past."""
    races: str = ""
    """The step whose requests, released together, may all have passed the check before any was counted."""
    listings_charged: bool = False
    """No cache answered a set-up request such as tools/list."""
    uncounted: tuple[str, ...] = ()
    """The steps whose requests pass the limiter by. A batch may still take one slot as a whole."""

    def changed(self, limit: Limit, **changes: object) -> "Reading":
        return replace(
            self, limits=tuple(each.model_copy(update=changes) if each is limit else each for each in self.limits)
        )


@dataclass(frozen=True)
class Stretch:
    """Requests on one quota, from a moment at which the limiter was as new."""

    limit: Limit
    ops: list[Op]
    surely_new: bool
    """False when traffic from before the run may still have counted."""


@dataclass(frozen=True)
class Breach:
    stretch: Stretch
    kind: str
    reason: str
    proof: list[Record]
    experiment: str
    doubt: str
    """What else could explain it. A breach with a doubt fails nothing."""
    spoils: frozenset[str]
    """Later experiments in the same stretch, which cannot be judged."""
    unsure: frozenset[int]
    """The requests that tell nothing about the limit: all of them, or with a doubt, the rejections that it covers."""


class _Cut(NamedTuple):
    """Something that cleared a quota, or only may have, at an instant between the two."""

    start: float
    end: float
    is_sure: bool


class Quotas:
    def __init__(self, decisions: Decisions, reading: Reading, per_limit: list[list[Op]] | None = None) -> None:
        """`per_limit` gives each limit's requests, where the rejections have been shared out already."""
        self.decisions, self.reading = decisions, reading
        self._records = decisions.records
        replays = decisions.replays if reading.replays_take_slots or reading.replays_are_admissions else []
        self._replays = {op[3] for op in replays}
        if per_limit is None:
            setups = (decisions.setups(limit, reading.listings_charged) for limit in reading.limits)
            per_limit = [decisions.queued.get(at, decisions.calls) + replays + each for at, each in enumerate(setups)]
            if reading.uncounted:
                per_limit = [self._without_uncounted(ops) for ops in per_limit]
            per_limit = self._share_out_rejections(per_limit)
        if reading.leaks:
            per_limit = [as_maybe(ops, self._lone_admissions) for ops in per_limit]
        if reading.races:
            crowds = {at for at, call in enumerate(decisions.view.calls) if call.step == reading.races}
            crowds -= {op[3] for op in decisions.calls if op[2] == REJECTED}
            per_limit = [as_maybe(ops, crowds) for ops in per_limit]
        self._per_limit = per_limit
        self.stretches = [
            stretch for limit, ops in zip(reading.limits, per_limit, strict=True) for stretch in self._split(limit, ops)
        ]

    @cached_property
    def breaches(self) -> list[Breach]:
        return [breach for stretch in self.stretches if (breach := self._breach(stretch))]

    def ops_of(self, limit: Limit) -> list[Op]:
        """A rejection is among them as such only if no other limit explains it."""
        return next(ops for each, ops in zip(self.reading.limits, self._per_limit, strict=True) if each is limit)

    def fits(self, rival: Reading, with_doubts: bool = False) -> bool:
        """`with_doubts` allows for traffic from before the run, and for refusals that may have had another cause."""
        quotas = Quotas(self.decisions, rival)
        for stretch in quotas.stretches:
            ops = stretch.ops
            for _, milder in quotas._doubts(stretch) if with_doubts else ():
                ops = milder(ops)
            if limiters.check(stretch.limit.policy, ops):
                return False
        return True

    def rules_out(self, rival: Reading, *experiments: str) -> bool:
        """Whether the requests of these experiments, and those that they share a window with, cannot fit `rival`."""
        replays = self.decisions.replays if rival.replays_take_slots or rival.replays_are_admissions else []
        # Without the uncounted requests, a rejection that several limits explained may be explained by none.
        per_limit = (Quotas(self.decisions, rival) if rival.uncounted else self)._per_limit
        for keep in map(self._up_to, filter(self.decisions.view.of, experiments)):
            quotas = Quotas(self.decisions, rival, [list(filter(keep, ops + replays)) for ops in per_limit])
            if any(limiters.check(stretch.limit.policy, stretch.ops) for stretch in quotas.stretches):
                return True
        return False

    def _up_to(self, experiment: str) -> Callable[[Op], bool]:
        """Keeps what the experiment's identities sent before its end, or before the end of its first part."""
        view = self.decisions.view
        calls = view.of(experiment)
        cast = None if view.plan.expect.shares_anything else view.cast(experiment)
        cut = calls[_MOST_OPS_FOR_A_RIVAL].sent if len(calls) > _MOST_OPS_FOR_A_RIVAL else math.inf
        end = min(cut, max(call.done for call in calls[:_MOST_OPS_FOR_A_RIVAL]))
        return lambda op: (
            op[0] <= end
            and op[3] not in self._in_doubt
            and (op[2] != REJECTED or op[1] < cut)
            and (not cast or self._records[op[3]].identity in cast)
        )

    def resolution(self, limit: Limit, direction: int, anchored: bool = False) -> int | None:
        """The smallest error in the limit, upwards (1) or downwards (-1), that this history rules out.

        `anchored` leaves out the chance that the edge of a window on the clock fell inside a burst.
        """
        left_out = self.decisions.unserved | (self._in_doubt if direction > 0 else set())
        pressed = (_start_of(each.ops) for each in self._pressed if each.limit is limit)
        samples = [[op for op in ops if op[3] not in left_out] for ops in pressed]
        declared = replace(limit.policy, align="first-request") if anchored else limit.policy
        error = 1
        while error <= max(2, limit.capacity // 4):
            change = direction * error + (limit.overshoot if direction > 0 else 0)
            if limit.capacity + change < 1:
                return error if any(op[2] == ADMITTED for ops in samples for op in ops) else None
            rival = replace(
                declared,
                requests=max(1, limit.requests + change),
                burst=limit.burst and limit.burst + change,
                overshoot=0,
            )
            for ops in samples:
                # Rejections show that the limit is no higher; admissions, that it is no lower.
                if limiters.check(rival, ops if direction > 0 else [op for op in ops if op[2] != REJECTED]):
                    return error
            error *= 2
        return None

    def by_the_limit_alone(self, refusal: Record) -> bool:
        """Whether no other limit or control can have refused it."""
        return refusal.id in self._surely_limited

    def by_some_limit(self, refusal: Record) -> bool:
        """Whether no control but a limit can have refused it."""
        return any(op[2] == REJECTED and self._records[op[3]] is refusal for op in self.decisions.calls)

    @cached_property
    def _surely_limited(self) -> set[int]:
        tightest = self.decisions.view.plan.expect.tightest
        own = (op for stretch in self.stretches if stretch.limit is tightest for op in stretch.ops)
        return {self._records[op[3]].id for op in own if op[2] == REJECTED}

    @cached_property
    def _in_doubt(self) -> set[int]:
        """Requests that the declared reading cannot explain either, so that they tell against no rival."""
        return {index for breach in self.breaches if breach.doubt for index in breach.unsure}

    @cached_property
    def _pressed(self) -> list[Stretch]:
        pressed = [each for each in self.stretches if len(each.ops) >= each.limit.capacity]
        return sorted(pressed, key=lambda each: -len(each.ops))[:_MOST_STRETCHES_FOR_A_RIVAL]

    @cached_property
    def _lone_admissions(self) -> set[int]:
        view, lone = self.decisions.view, set[int]()
        steps: dict[tuple[str, str], list[int]] = defaultdict(list)
        for index, call in enumerate(view.calls):
            steps[call.experiment, call.step].append(index)
        for indexes in steps.values():
            refused = [view.is_refused(view.calls[index]) for index in indexes]
            follows = [*refused[1:2], *refused[:-1]] if len(refused) > 1 else [False]
            lone |= {index for index, own, other in zip(indexes, refused, follows, strict=True) if other and not own}
        return lone

    def _without_uncounted(self, ops: list[Op]) -> list[Op]:
        passing = {op[3]: call for op in ops if (call := self._records[op[3]]).step in self.reading.uncounted}
        passing = {index: call for index, call in passing.items() if call.method == CALL}
        may_charge = len(self.reading.limits) > 1 or self.reading.limits[0].rejections_charged
        spending = {index: call for index, call in passing.items() if may_charge or call.outcome not in REFUSED}
        kept = set({call.sent: index for index, call in spending.items() if call.step == RPC_BATCH_STEP}.values())
        return as_maybe([op for op in ops if op[3] in kept or op[3] not in passing], kept)

    def _share_out_rejections(self, per_limit: list[list[Op]]) -> list[list[Op]]:
        """A rejection counts against a limit only if no other explains it. If one does, it may have taken a slot."""
        if len(per_limit) < 2:
            return per_limit
        rejected = [{op[3] for op in ops if op[2] == REJECTED} for ops in per_limit]
        stretches = [
            [each.ops for each in self._split(limit, ops) if any(op[2] == REJECTED for op in each.ops)]
            for limit, ops in zip(self.reading.limits, per_limit, strict=True)
        ]
        explained: list[set[int]] = [set() for _ in per_limit]
        assumed: list[set[int] | None] = [None] * len(per_limit)

        def by_others(at: int) -> set[int]:
            return set().union(*explained[:at], *explained[at + 1 :])

        while stale := [at for at in range(len(per_limit)) if assumed[at] != by_others(at)]:
            for at in stale:
                elsewhere = assumed[at] = by_others(at)
                policy = self.reading.limits[at].policy
                unexplained = (limiters.unexplained(policy, with_charges(ops, elsewhere)) for ops in stretches[at])
                explained[at] |= rejected[at].difference(*unexplained)
        return [as_maybe(ops, by_others(at)) for at, ops in enumerate(per_limit)]

    def by_quota(self, limit: Limit, ops: list[Op]) -> Iterator[Stretch]:
        """The requests of each quota, from the start of the run or from a reset."""
        view, records = self.decisions.view, self._records
        is_faulty = self.reading.only is None or self.reading.only is limit
        split_by = self.reading.split_by if is_faulty else ""
        quota_of = quota_key(limit, split_by)
        quotas: dict[Hashable, list[Op]] = defaultdict(list)
        for op in ops:
            quotas[quota_of(records[op[3]])].append(op)
        for its_ops in quotas.values():
            its_ops.sort()
            first = records[its_ops[0][3]]
            owner = "" if limit.is_shared else first.identity
            cuts = [_Cut(hook.start, hook.end, True) for hook in view.resets(owner or None)]
            cuts += [_Cut(hook.end, hook.end, False) for hook in view.losses_of_state]
            if self.reading.reconnect_refills and is_faulty:
                cuts += [_Cut(each.at, each.at, True) for each in view.reconnects if each.identity == first.identity]
            is_ours = split_by == "connection" or bool("session" in limit.scope and first.session)
            is_new = is_ours or view.plan.is_new(owner)
            for part, was_cleared in self._cut(its_ops, sorted(cuts)):
                if part:
                    yield Stretch(limit, part, is_new or was_cleared or part[0][0] >= limit.memory)

    def _split(self, limit: Limit, ops: list[Op]) -> Iterator[Stretch]:
        for quota in self.by_quota(limit, ops):
            # A clock keeps its phase through an idle spell, and that is what pins its edges down.
            memory = math.inf if limit.may_follow_clock else limiters.memory(limit.policy, len(quota.ops))
            for stretch in between_idle_spells(quota.ops, memory):
                yield Stretch(
                    limit, self._charge_replays(limit, stretch), quota.surely_new or stretch[0][0] >= limit.memory
                )

    def _cut(self, ops: list[Op], cuts: list[_Cut]) -> Iterator[tuple[list[Op], bool]]:
        """A request that overlaps a cut, or that we gave up on before it, may fall on either side."""
        if not cuts:
            yield ops, False
            return
        records = self._records

        def middle(op: Op) -> float:
            return (records[op[3]].sent + records[op[3]].done) / 2

        def straddles(op: Op, cut: _Cut) -> bool:
            record = records[op[3]]
            if record.outcome in OPEN_ENDED and record.sent < cut.end:
                return op[1] > cut.start
            error = self.decisions.view.clock_error[record.worker]
            return record.sent + error < cut.end and cut.start < record.done - error

        ops = sorted(ops, key=middle)
        start, lingering, was_cleared = 0, list[Op](), False
        for cut in cuts:
            end = bisect_left(ops, (cut.start + cut.end) / 2, start, key=middle)
            early = [op for op in ops[end:] if records[op[3]].sent < cut.end and straddles(op, cut)]
            late = [op for op in lingering + ops[start:end] if straddles(op, cut)]
            either = {op[3] for op in early + late}
            before = as_maybe(lingering + ops[start:end] + early, either)
            yield sorted(before), was_cleared
            ops[end:] = as_maybe(ops[end:], either) if early else ops[end:]
            if cut.is_sure:
                lingering = [(max(op[0], cut.start), op[1], MAYBE, op[3]) for op in late]
            else:
                lingering += [(op[0], op[1], MAYBE, op[3]) for op in ops[start:end]]
            start, was_cleared = end, was_cleared or cut.is_sure
        yield sorted(lingering + ops[start:]), was_cleared

    def _charge_replays(self, limit: Limit, ops: list[Op]) -> list[Op]:
        if not self._replays:
            return ops
        answers = sorted((op for op in ops if op[2] == ADMITTED or op[3] in self._replays), key=lambda op: op[1])
        first = answers if self.reading.replays_are_admissions else answers[: limit.capacity]
        charged = {op[3] for op in first} & self._replays
        if len(answers) > limit.capacity and not self.reading.replays_are_admissions:
            # Set-up requests and other unknowns may have taken some of those slots.
            unknowns = sum(op[2] == MAYBE and op[3] not in self._replays and op[0] <= first[-1][1] for op in ops)
            charged -= {op[3] for op in first[max(0, len(first) - unknowns) :]}
        return [(op[0], op[1], ADMITTED, op[3]) if op[3] in charged else op for op in ops]

    def _breach(self, stretch: Stretch) -> Breach | None:
        policy = stretch.limit.policy
        found = limiters.check(policy, stretch.ops)
        if not found:
            return None
        ops, doubt = stretch.ops, ""
        for reason, milder in self._doubts(stretch):
            if not limiters.check(policy, milder(ops)):
                doubt = reason
                break
            ops = milder(ops)
        experiments = list(dict.fromkeys(self._records[op[3]].experiment for op in stretch.ops))
        at, found = self._first_breach(policy, ops, experiments) or (0, found)
        proof = [self._records[index] for index in found.ids if index != _EARLIER_TRAFFIC]
        unsure, spoils = frozenset(op[3] for op in stretch.ops), frozenset(experiments[at + 1 :])
        if doubt:
            until = max((limit.memory for limit in self.reading.limits), default=0.0)
            unsure = frozenset(
                op[3] for op in stretch.ops if op[2] == REJECTED and (op[0] < until or op[3] in self.decisions.doubtful)
            )
            spoils &= {self._records[index].experiment for index in unsure}
        return Breach(stretch, found.kind, found.reason, proof, experiments[at], doubt, spoils, unsure)

    def _doubts(self, stretch: Stretch) -> Iterator[tuple[str, Callable[[list[Op]], list[Op]]]]:
        limit, doubtful = stretch.limit, self.decisions.doubtful
        if not stretch.surely_new:
            earlier = [(-limit.memory, 0.0, MAYBE, _EARLIER_TRAFFIC)] * (limit.capacity + limit.overshoot)
            yield "traffic from before the run may have used up part of the quota", lambda ops: earlier + ops
        for other in self.reading.limits:
            if other is not limit and (unsure := self.after_earlier_traffic(other)):
                reason = f"traffic from before the run may have used up part of {other}"
                yield reason, lambda ops, unsure=unsure: as_maybe(ops, unsure)  # type: ignore[misc]
        if doubtful:
            yield "the refusals may have had another cause than the limit", lambda ops: as_maybe(ops, doubtful)

    def maybe_not_by(self, limit: Limit) -> set[int]:
        """The rejections that another control may have made, or another limit that earlier traffic helped to fill."""
        others = (other for other in self.reading.limits if other is not limit)
        return self.decisions.doubtful.union(*map(self.after_earlier_traffic, others))

    def after_earlier_traffic(self, limit: Limit) -> set[int]:
        """The rejections at which earlier traffic may have used the rest of this limit.

        That is far-fetched where the run had used under half of it, and it went on to admit requests a moment later.
        """
        found, memory = set(), limit.memory
        for stretch in self.stretches:
            if stretch.limit is limit and not stretch.surely_new:
                admitted = [*(op[0] for op in stretch.ops if op[2] == ADMITTED), math.inf]
                for at, op in enumerate(stretch.ops):
                    if op[2] == REJECTED and op[0] < memory:
                        stayed_full = admitted[bisect_left(admitted, op[1])] - op[1] > limit.per / limit.requests / 2
                        found |= {op[3]} if stayed_full or at >= limit.capacity // 2 else set()
        return found

    def _first_breach(self, policy: Policy, ops: list[Op], experiments: list[str]) -> tuple[int, Violation] | None:
        for at in range(len(experiments)):
            so_far = set(experiments[: at + 1])
            # Later requests stay as unknowns, so that the answer holds even if experiments overlapped.
            later = {op[3] for op in ops if op[3] != _EARLIER_TRAFFIC and self._records[op[3]].experiment not in so_far}
            if found := limiters.check(policy, as_maybe(ops, later)):
                return at, found
        return None


def quota_key(limit: Limit, split_by: str = "") -> Callable[[Record], Hashable]:
    by_identity, by_session, by_tool = not limit.is_shared, "session" in limit.scope, "tool" in limit.scope
    if by_identity and not by_session and not by_tool and not split_by:
        return lambda record: record.identity
    return lambda record: (
        by_identity and record.identity,
        by_session and record.session,
        by_tool and record.step == OTHER_TOOL_STEP,
        split_by and record.replica,
        split_by == "connection" and (record.worker, record.connection),
    )


def between_idle_spells(ops: list[Op], memory: float) -> Iterator[list[Op]]:
    start, busy_until = 0, -math.inf
    for at, op in enumerate(ops):
        if op[0] > busy_until + memory and at:
            yield ops[start:at]
            start = at
        if op[1] > busy_until:
            busy_until = op[1]
    if ops:
        yield ops[start:] if start else ops


def with_charges(ops: list[Op], indexes: set[int]) -> list[Op]:
    """These rejections, which another limit made, may each have taken a slot here, but cannot explain themselves."""
    refused = sorted(op for op in ops if op[2] == REJECTED) if indexes else []
    charges, busy_until = [], -math.inf
    for op, following in zip(refused, [*refused[1:], (math.inf,)], strict=False):
        if op[3] in indexes:
            is_alone = busy_until < op[0] and op[1] < following[0]
            charges.append(
                (op[1] + _JUST_AFTER, op[1] + _JUST_AFTER, MAYBE, op[3]) if is_alone else (op[0], op[1], MAYBE, op[3])
            )
        busy_until = max(busy_until, op[1])
    return ops + charges


def as_maybe(ops: list[Op], indexes: set[int]) -> list[Op]:
    return [(op[0], op[1], MAYBE, op[3]) if op[3] in indexes else op for op in ops]


def _start_of(ops: list[Op]) -> list[Op]:
    """The first part of a long stretch, without the rejections that its remainder could explain."""
    if len(ops) <= _MOST_OPS_FOR_A_RIVAL:
        return ops
    end = ops[_MOST_OPS_FOR_A_RIVAL][0]
    return [op for op in ops[:_MOST_OPS_FOR_A_RIVAL] if op[2] != REJECTED or op[1] < end]
