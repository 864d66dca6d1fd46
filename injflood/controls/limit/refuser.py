"""Which refusals the declared limits can explain."""

import math
from functools import cache

from injflood.checks import limiters
from injflood.checks.attribution import Attribution, Chance, Refuser
from injflood.checks.limiters import MAYBE, REJECTED
from injflood.checks.quotas import with_charges
from injflood.checks.view import OPEN_ENDED, View
from injflood.history import BREAKER_OPEN, Record
from injflood.plan import Limit


def refuser(view: View, causes: Attribution) -> Refuser:
    limits = view.plan.expect.limit

    def cleared_at(limit: Limit, refusal: Record) -> float:
        resets = view.resets(None if limit.is_shared else refusal.identity)
        return max((hook.start for hook in resets if hook.end <= view.latest(refusal)), default=-math.inf)

    def decided(record: Record) -> tuple[float, float]:
        """A request that is held at the provider was admitted before it got there."""
        earliest, latest = view.span(record)
        calls = view.provider_calls.get(record.id)
        return earliest, max(earliest, min(latest, calls[0].start + view.plan.expect.tick)) if calls else latest

    def may_be_full(index: int, refusal: Record, is_chained: bool) -> bool:
        owner = None if limits[index].is_shared else refusal.identity
        return refusal not in with_room(index, owner, cleared_at(limits[index], refusal), is_chained)

    @cache
    def with_room(index: int, identity: str | None, cleared: float, is_chained: bool) -> set[Record]:
        """The refusals at which this quota cannot have been full, even if every other request took a slot."""
        limit = limits[index]
        records = [
            record
            for record in (view.calls if limit.counts == "calls" else view.calls + view.setups)
            if identity in (None, record.identity)
            and (view.latest(record) >= cleared or record.outcome in OPEN_ENDED)
            and record.id not in view.replayed_from
        ]
        ops = [(*decided(each), REJECTED if view.is_refused(each) else MAYBE, at) for at, each in enumerate(records)]
        # Where an experiment makes another control refuse, the limiter may stand ahead of it and charge all the same.
        effects = {at: view.effects(records[at].experiment) for _, _, kind, at in ops if kind == REJECTED}
        provoked = {at for at, each in effects.items() if each.causes_errors or each.judges_refusals is True}
        ops = with_charges(ops, provoked)
        if is_chained:  # a request may take a slot here before another limit refuses it
            others = [other for other in range(len(limits)) if other != index]
            refused = [op for op in ops if op[2] == REJECTED and records[op[3]].outcome != BREAKER_OPEN]
            ops = with_charges(
                ops, {op[3] for op in refused if any(may_be_full(at, records[op[3]], False) for at in others)}
            )
        return {records[at] for at in limiters.unexplained(limit.policy, ops)}

    def chance(refusal: Record) -> Chance:
        if any(may_be_full(index, refusal, len(limits) > 1) for index in range(len(limits))):
            return Chance.REAL
        for limit in limits:
            is_new = view.plan.is_new("" if limit.is_shared else refusal.identity)
            if not is_new and refusal.sent < limit.memory and cleared_at(limit, refusal) < 0:
                return Chance.SLIGHT  # traffic from before the run may have used it up
        return Chance.NONE

    return Refuser(chance)
