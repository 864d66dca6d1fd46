"""Name what is wrong with a limit: find the one change to the declared limits under which the whole history fits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

from injflood.checks.limiters import ADMITTED, REJECTED
from injflood.checks.measuring import search
from injflood.checks.quotas import Breach, Quotas, Reading
from injflood.checks.trust import base_name
from injflood.controls.limit.advice import describe, plan_lines
from injflood.controls.limit.aspects import Aspect
from injflood.controls.limit.keys import shows_charges
from injflood.controls.limit.prober import CROWD
from injflood.controls.limit.rivals import Rivals
from injflood.plan import Limit, format_duration

_FOREVER = 100
_COUNTS_ALL = 'set-up requests take slots too. If that is meant, set counts = "all"'
_SCOPE_CHECKS = {"identity": "limit.neighbour", "tool": "limit.tools", "session": "limit.survives-reconnect"}


@dataclass(frozen=True)
class Cause:
    check: str
    limit: Limit
    likely: str = ""
    """Where the check's own words would say less."""
    key: str = ""
    """The claim that it refutes."""
    rival: Reading | None = None


def diagnose(quotas: Quotas, breaches: list[Breach], aspects: Sequence[Aspect] = ()) -> Cause | None:
    limits = list({id(breach.stretch.limit): breach.stretch.limit for breach in breaches}.values())
    causes = (
        cause
        for find in (partial(_ways_in, aspects), _structural, _figures, _policies)
        for limit in limits
        for cause in find(quotas, limit, breaches)
    )
    # Earlier traffic could explain any refusal, so a cause that needs that excuse is only taken for want of a better.
    excused = None
    for cause in causes:
        if cause.rival is None:
            return excused or cause
        if quotas.fits(cause.rival, with_doubts=True):
            if quotas.breaches != breaches or quotas.fits(cause.rival):
                return cause
            excused = excused or cause
    return excused


def _ways_in(aspects: Sequence[Aspect], quotas: Quotas, limit: Limit, breaches: list[Breach]) -> Iterator[Cause]:
    for aspect in aspects:
        if aspect.uncounted and any(base_name(breach.experiment) == aspect.experiment for breach in breaches):
            yield Cause(aspect.id, limit, rival=replace(quotas.reading, uncounted=aspect.uncounted))


def _structural(quotas: Quotas, limit: Limit, breaches: list[Breach]) -> Iterator[Cause]:
    reading, view = quotas.reading, quotas.decisions.view
    kinds = {breach.kind for breach in breaches}
    if quotas.decisions.replays and "too-few" in kinds:
        yield Cause("replay.no-slot", limit, rival=replace(reading, replays_take_slots=True))
    for part, scope in Rivals(quotas, limit).other_scopes():
        likely = (
            ""
            if limit is view.plan.expect.tightest and part != "session"
            else f'{limit} has scope = "{"+".join(scope)}"'
        )
        # A quota that is split so finely that it refuses nothing cannot be told from none.
        if "too-few" in kinds or _refused_any(quotas, limit) or (limit.is_shared and len(view.plan.expect.limit) == 1):
            yield Cause(_SCOPE_CHECKS[part], limit, likely, "scope", reading.changed(limit, scope=scope))
    if "too-many" not in kinds or not _refused_any(quotas, limit):
        return
    for faulty in (reading, replace(reading, only=limit))[: len(reading.limits)]:
        yield Cause("limit.survives-reconnect", limit, rival=replace(faulty, reconnect_refills=True))
    by_session = sorted({*limit.scope, "session"} - {"global"})
    yield Cause("limit.survives-reconnect", limit, rival=reading.changed(limit, scope=by_session))
    for faulty in (reading, replace(reading, only=limit))[: len(reading.limits)]:
        if len(view.target.urls) > 1:
            yield Cause("limit.shared", limit, rival=replace(faulty, split_by="replica"))
        yield Cause("limit.shared", limit, rival=replace(faulty, split_by="connection"))


def _refused_any(quotas: Quotas, limit: Limit) -> bool:
    return any(op[2] == REJECTED for op in quotas.ops_of(limit))


def _figures(quotas: Quotas, limit: Limit, breaches: list[Breach]) -> Iterator[Cause]:
    rivals, reading = Rivals(quotas, limit), quotas.reading
    counting_all, is_short = reading.changed(limit, counts="all"), any(each.kind == "too-few" for each in breaches)
    may_count_all = limit.counts == "calls" and bool(quotas.decisions.view.setups) and is_short
    if may_count_all and not quotas.fits(reading.changed(limit, **rivals.with_capacity(max(1, limit.capacity - 1)))):
        yield Cause("limit.too-few", limit, _COUNTS_ALL, "requests", counting_all)
    if count := search(lambda count: rivals.side(**rivals.with_capacity(count)), limit.capacity, is_whole=True):
        is_higher = count > limit.capacity
        likely = f"the limit is {'higher' if is_higher else 'lower'} than declared"
        if not is_higher:
            likely += ", or something else draws on the same quota"
            likely += f"; or {_COUNTS_ALL}" if may_count_all and quotas.fits(counting_all) else ""
        elif not _refused_any(quotas, limit):
            is_only = len(reading.limits) == 1
            likely = (
                "no limit is enforced on this path" if is_only else f"{limit} is not enforced, or has another scope"
            )
        check, key = f"limit.too-{'many' if is_higher else 'few'}", "burst" if limit.burst else "requests"
        yield Cause(check, limit, likely, key, reading.changed(limit, **rivals.with_capacity(count)))
    if limit.behaviour == "stepped-bucket" and (
        step := search(lambda step: rivals.side(requests=int(step), overshoot=0), limit.requests, is_whole=True)
    ):
        check, amount = ("limit.too-many", "more") if step > limit.requests else ("limit.too-few", "fewer")
        rival = reading.changed(limit, requests=int(step), overshoot=0)
        yield Cause(check, limit, f"each step brings {amount} than {limit.requests} tokens", "requests", rival)
    if any(record.step == CROWD for record in quotas.decisions.view.calls) and _refused_any(quotas, limit):
        # On a clock's window, the crowd's surplus may only show much later, as an edge in the wrong place.
        yield Cause("limit.atomic", limit, rival=replace(reading, races=CROWD))
    yield from _charging(quotas, limit, only_if=limit.algorithm != "token-bucket")
    if per := search(lambda per: -rivals.side(per=per), limit.per, is_whole=False):
        likely = "the count never expires" if per > _FOREVER * limit.per else ""
        if not likely:
            likely = f"the window is {'longer' if per > limit.per else 'shorter'} than {format_duration(limit.per)}"
        yield Cause("limit.recovers", limit, likely, "per", reading.changed(limit, per=per))


def _charging(quotas: Quotas, limit: Limit, only_if: bool) -> Iterator[Cause]:
    if only_if and shows_charges(limit):
        rival = quotas.reading.changed(limit, rejections_charged=not limit.rejections_charged)
        yield Cause("limit.rejections", limit, _charging_advice(limit), "rejections_charged", rival)


def _charging_advice(limit: Limit) -> str:
    was, now = ("not ", "false") if limit.rejections_charged else ("", "true")
    return f"rejections are {was}charged. If that is meant, set rejections_charged = {now}"


def _policies(quotas: Quotas, limit: Limit, breaches: list[Breach]) -> Iterator[Cause]:
    yield from _charging(quotas, limit, only_if=limit.algorithm == "token-bucket")
    yield from _other_models(quotas, limit)
    likely = "now and then a request over the limit gets through"
    yield Cause("limit.too-many", limit, likely, "requests", replace(quotas.reading, leaks=True, races=CROWD))
    if any(_is_a_race(quotas, each) for each in breaches) and all(_had_company(each) for each in breaches):
        yield Cause("limit.atomic", limit)


def _other_models(quotas: Quotas, limit: Limit) -> Iterator[Cause]:
    changes: list[tuple[str, dict[str, Any]]] = [
        ("algorithm", each | {"align": None}) for each in Rivals(quotas, limit).other_algorithms()
    ]
    if limit.align:
        changes.insert(0, ("align", {"align": "clock" if limit.align == "first-request" else "first-request"}))
    if limit.algorithm == "token-bucket":
        changes.insert(0, ("refill", {"refill": "smooth" if limit.refill == "steps" else "steps"}))
    for key, change in changes:
        real = describe(limit.model_copy(update=change))
        likely = f"the limiter {real}. If that is meant, {plan_lines(limit, change)}"
        yield Cause("limit.window", limit, likely, key, quotas.reading.changed(limit, **change))


def with_other_model(quotas: Quotas, cause: Cause | None) -> Cause | None:
    """A short history may fit another figure and another model, or several models. Then all are named."""
    if not cause or not cause.rival or cause.key not in ("requests", "burst", "per", "algorithm"):
        return cause
    others = (each for each in _other_models(quotas, cause.limit) if each.likely != cause.likely)
    fitting = (each.likely for each in others if each.rival and quotas.fits(each.rival, cause.key == "algorithm"))
    return replace(cause, likely="; or ".join([cause.likely, *fitting]))


def _had_company(breach: Breach) -> bool:
    """Whether any two of the requests that show too many admissions were in flight at once."""
    proof = sorted(breach.proof, key=lambda record: record.sent)
    return breach.kind == "too-many" and any(later.sent < earlier.done for earlier, later in pairwise(proof))


def _is_a_race(quotas: Quotas, breach: Breach) -> bool:
    """Too many were admitted, and the last of them came in a crowd, before any rejection had shown the quota spent."""
    proof = sorted(breach.proof, key=lambda record: record.sent)
    ids = {record.id for record in proof}
    records = quotas.decisions.records
    admitted = [op for op in breach.stretch.ops if op[2] == ADMITTED and records[op[3]].id in ids]
    if breach.kind != "too-many" or len(admitted) < 2:
        return False
    last = admitted[-1]
    rejected = [op for op in breach.stretch.ops if op[2] == REJECTED and op[0] > admitted[0][0] - 1e-3]
    in_a_crowd = last[0] < admitted[-2][1] or records[last[3]].step == CROWD
    return in_a_crowd and not any(op[1] < last[0] for op in rejected) and _refused_any(quotas, breach.stretch.limit)
