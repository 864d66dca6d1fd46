"""Hold the requests of one limit against rivals: the same limit with one key changed."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from injflood.checks import limiters
from injflood.checks.limiters import ADMITTED, MAYBE, REJECTED, Violation
from injflood.checks.measuring import DURATION_ERROR, Bounds, amount_bounds, count_bounds
from injflood.checks.quotas import Quotas, Stretch, as_maybe, between_idle_spells
from injflood.history import ANSWERED
from injflood.history.marks import LIST_TOOLS_STEP, RPC_BATCH_STEP
from injflood.plan import Limit

_MOST_QUOTAS = 40
_MOST_OPS = 30_000
_LENGTH_STEP, _MOST_LENGTHS, _SLOT_STEPS = 0.01, 20, 60
_REGROUPING = {"scope", "counts", "rejections_charged"}


class Rivals:
    def __init__(self, quotas: Quotas, limit: Limit) -> None:
        self._quotas, self.limit = quotas, limit
        self._view = quotas.decisions.view

    def changed(self, **changes: Any) -> Limit:
        return self.limit.model_copy(update=changes)

    def with_capacity(self, count: float) -> dict[str, Any]:
        return {"burst" if self.limit.burst else "requests": int(count), "overshoot": 0}

    def excludes(self, **changes: Any) -> bool:
        """Whether requests that fit the limit could not have come from the rival."""
        rival = self.changed(**changes)
        quotas = self._sound if _REGROUPING.isdisjoint(changes) else self._group(rival, self._sound_ops)
        return self._excludes(rival, quotas)

    def _excludes(self, rival: Limit, quotas: list[Stretch], spans_idle_spells: bool = True) -> bool:
        for at, quota in enumerate(quotas):
            if self._violation(rival, quota, self._allows_earlier, self._rounds_one_way, spans_idle_spells):
                quotas.insert(0, quotas.pop(at))  # the next rival is likely to fall there too
                return True
        return False

    def side(self, **changes: Any) -> int:
        """1 if the rival admits too little for the history, -1 if it admits too much, and 0 if it fits."""
        rival = self.changed(**changes)
        kinds = {found.kind for quota in self._whole if (found := self._violation(rival, quota, True))}
        return 1 if "too-many" in kinds else -1 if kinds else 0

    def capacity_bounds(self, refine: bool) -> Bounds:
        limit = self.limit

        def is_excluded(count: float) -> bool:
            is_allowed = limit.capacity <= count <= limit.capacity + limit.overshoot
            return not is_allowed and self.excludes(**self.with_capacity(count))

        return count_bounds(is_excluded, limit.capacity, refine, limit.overshoot)

    def window_bounds(self, refine: bool) -> Bounds:
        limit = self.limit

        def is_excluded(per: float) -> bool:
            # A slower bucket that makes the rate up with its overshoot still does what the plan claims.
            if limit.behaviour == "token-bucket" and per > limit.per:
                per *= limit.policy.ceiling / limit.requests
            return self._excludes_all_beyond(per) if limit.may_follow_clock else self.excludes(per=per)

        return amount_bounds(is_excluded, limit.per, DURATION_ERROR, refine)

    def _excludes_all_beyond(self, per: float) -> bool:
        """Over many windows, a clock's edges can miss ours by luck where those of a length further off hit them."""
        factor = 1 + math.copysign(_LENGTH_STEP, per - self.limit.per)
        # A counter that rounds the other way is a slot ahead, which makes up for a length that is further off.
        fewest = _SLOT_STEPS // self.limit.capacity if self.limit.algorithm == "sliding-counter" else 0
        for step in range(_MOST_LENGTHS):
            rival = self.changed(per=per * factor**step)
            if step >= fewest and self._excludes(rival, self._sound, spans_idle_spells=False):
                break
            if not self._excludes(rival, self._sound):
                return False
        return True

    def other_algorithms(self) -> Iterator[dict[str, Any]]:
        """With room for one request, most algorithms are the same."""
        for algorithm in ("fixed-window", "sliding-log", "token-bucket", "sliding-counter"):
            if algorithm != self.limit.behaviour:
                yield {
                    "algorithm": algorithm,
                    "burst": None,
                    "refill": "smooth",
                    "align": "clock" if algorithm == "sliding-counter" else None,
                }

    def other_scopes(self) -> Iterator[tuple[str, list[str]]]:
        """Each scope that differs in one part, with that part."""
        scope = set(self.limit.scope) - {"global"}
        if "session" in scope:
            yield "session", sorted(scope - {"session"} | {"identity"})
        elif len(self._view.plan.identities) > 1:
            yield "identity", sorted(scope ^ {"identity"}) or ["global"]
        if self._view.target.other_tool:
            yield "tool", sorted(scope ^ {"tool"}) or ["global"]

    @property
    def must_charge_set_up(self) -> bool:
        """Whether any request that this channel and era have, other than a call, must take a slot."""
        decisions = self._quotas.decisions
        charged = (decisions.records[op[3]] for op in decisions.setups(self.limit) if op[2] == ADMITTED)
        return any(record.step != RPC_BATCH_STEP for record in charged)  # A batch's session is of another era.

    @property
    def may_charge_listings(self) -> bool:
        """Whether the run listed the tools to see if that takes a slot, and the history leaves it open."""
        limit, quotas = self.limit, self._quotas
        # A refill can give the slot back at once, and a queue would only delay the request that lacks it.
        if limit.counts != "calls" or limit.algorithm == "token-bucket" or limit.queue:
            return False
        is_asked = any(setup.step == LIST_TOOLS_STEP and setup.outcome == ANSWERED for setup in self._view.setups)
        return is_asked and quotas.fits(quotas.reading.changed(limit, counts=["tools/list"]), with_doubts=True)

    def count_of(self, kind: int) -> int:
        return sum(op[2] == kind for op in self._sound_ops)

    def _violation(
        self,
        rival: Limit,
        quota: Stretch,
        allows_earlier: bool,
        is_consistent: bool = False,
        spans_idle_spells: bool = True,
    ) -> Violation | None:
        """A real sliding counter `is_consistent` in how it rounds, though no failure rests on that."""
        ops = quota.ops
        if allows_earlier and not quota.surely_new and ops[0][0] < rival.memory:
            ops = [(-rival.memory, 0.0, MAYBE, -1)] * min(_most_spent_before(rival, ops), _MOST_OPS) + ops
        policies = [rival.policy]
        if rival.algorithm == "sliding-counter" and is_consistent:
            policies = [replace(rival.policy, rounds="down"), replace(rival.policy, rounds="up")]
        # Short stretches are quicker to judge, but only the whole pins down the phase of a clock.
        parts = list(between_idle_spells(ops, limiters.memory(rival.policy, len(ops))))
        parts += [ops] if spans_idle_spells and rival.may_follow_clock and len(parts) > 1 else []
        found = None
        for policy in policies:
            if not (found := next(filter(None, (limiters.check(policy, part) for part in parts)), None)):
                break
        return found

    @cached_property
    def _allows_earlier(self) -> bool:
        """A run that is not complete takes it that nothing was spent before it, if the limit then fits."""
        return self._view.plan.run.is_complete or any(self._violation(self.limit, each, False) for each in self._sound)

    @cached_property
    def _rounds_one_way(self) -> bool:
        is_counter = self.limit.algorithm == "sliding-counter"
        return not (is_counter and any(self._violation(self.limit, quota, True, True) for quota in self._sound))

    @cached_property
    def _sound_ops(self) -> list[tuple[float, float, int, int]]:
        """Requests that the limit cannot explain tell against no rival, and nor do those that were lost on the way."""
        own = (breach for breach in self._quotas.breaches if breach.stretch.limit is self.limit)
        unsure = {index for breach in own for index in breach.unsure}
        decisions = self._quotas.decisions
        lost = set() if self.limit.rejections_charged else decisions.unserved
        own_ops = self._quotas.ops_of(self.limit)
        if len(self._quotas.reading.limits) == 1 and not self.limit.rejections_charged:
            lost = lost | {op[3] for op in own_ops if op[2] == REJECTED and op[3] in unsure}  # They took no slot.
        ops = (op for op in as_maybe(own_ops, unsure) if op[3] not in lost)
        # A failure allows for a request that arrives long after we gave up on it. A measurement need not.
        return [op if op[1] < math.inf else (op[0], decisions.records[op[3]].done, *op[2:]) for op in ops]

    @cached_property
    def _sound(self) -> list[Stretch]:
        return self._thinned(
            [each for each in self._group(self.limit, self._sound_ops) if 2 * len(each.ops) >= self.limit.capacity]
        )

    @cached_property
    def _whole(self) -> list[Stretch]:
        return self._thinned(self._group(self.limit, self._quotas.ops_of(self.limit)))

    def _group(self, limit: Limit, ops: list[tuple[float, float, int, int]]) -> list[Stretch]:
        if limit.counts != self.limit.counts:
            ops = [op for op in ops if op[3] < len(self._view.calls)]
        quotas = sorted(self._quotas.by_quota(limit, ops), key=lambda each: each.ops[0][0] - each.ops[-1][0])
        return [Stretch(limit, _start_of(each.ops), each.surely_new) for each in quotas[:_MOST_QUOTAS]]

    def _thinned(self, quotas: list[Stretch]) -> list[Stretch]:
        """Of a long run of rejections, those near its ends say all there is, unless they take slots."""
        if self.limit.rejections_charged:
            return quotas
        for quota in quotas:
            kinds = [MAYBE, MAYBE, *(op[2] for op in quota.ops), MAYBE, MAYBE]
            quota.ops[:] = [
                op
                for at, op in enumerate(quota.ops)
                if op[2] != REJECTED or at % 8 == 0 or kinds[at : at + 5].count(REJECTED) < 5
            ]
        return quotas


def _most_spent_before(limit: Limit, ops: list[tuple[float, float, int, int]]) -> int:
    """A bucket that went on to admit these cannot have lacked more than this when the run began."""
    full = limit.capacity + limit.overshoot
    if not limit.policy.is_smooth:
        return full
    rate, ends = limit.policy.ceiling / limit.per, sorted(op[1] for op in ops if op[2] == ADMITTED)
    room = (full + rate * end - taken for taken, end in enumerate(ends, 1) if end < math.inf)
    return max(0, math.ceil(min([full, *room])))


def _start_of(ops: list[tuple[float, float, int, int]]) -> list[tuple[float, float, int, int]]:
    """The first part of a long stretch, without the rejections that its remainder could explain."""
    if len(ops) <= _MOST_OPS:
        return ops.copy()
    return [op for op in ops[:_MOST_OPS] if op[2] != REJECTED or op[1] < ops[_MOST_OPS][0]]
