"""Say of each figure and key of a limit whether the run confirmed it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from injflood.checks.analysis import Analysis
from injflood.checks.findings import CONFIRMED, ClaimResult, Finding
from injflood.checks.limiters import REJECTED
from injflood.checks.measuring import DURATION_ERROR, Bounds, count_bounds, measured, refuted, resting_on, settled
from injflood.checks.quotas import Quotas
from injflood.controls.limit.diagnosis import Cause
from injflood.controls.limit.keys import claims_of, more_room_needed, scope_needs
from injflood.controls.limit.rivals import Rivals
from injflood.history import AskedAgain
from injflood.plan import Limit

_ENOUGH_REJECTIONS = 12
_ENOUGH_ATTEMPTS = 3
_SLOW_TOKEN = 5.0


def judge_claims(
    analysis: Analysis, limit: Limit, cause: Cause | None, findings: list[Finding]
) -> Iterator[ClaimResult]:
    view, quotas = analysis.view, analysis.quotas
    claims, rivals = claims_of(view.plan, limit), Rivals(quotas, limit)
    is_culprit = cause is not None and cause.limit is limit
    if cause and cause.rival and is_culprit and cause.key in ("requests", "burst", "per"):
        # The other figures are measured on the limit that the target really has.
        real = cause.rival.limits[next(at for at, each in enumerate(quotas.reading.limits) if each is limit)]
        rivals = Rivals(Quotas(quotas.decisions, cause.rival), real)
    counts, windows = rivals.capacity_bounds(analysis.with_figures), rivals.window_bounds(analysis.with_figures)
    results = dict(_judge(rivals, claims, counts, windows, findings))
    if len(view.history.of(AskedAgain)) >= _ENOUGH_ATTEMPTS and (needs := more_room_needed(view.plan, limit)):
        results = {name: replace(each, why=needs) if each.why else each for name, each in results.items()}
    if "scope" in claims and (needs := scope_needs(view.plan, view.target, limit)):
        results["scope"] = settled(claims["scope"], False, needs)
    if cause and is_culprit and cause.key in claims:
        real_figures = {"per": windows, "requests": counts, "burst": counts} if rivals.limit is not limit else {}
        results[cause.key] = refuted(claims[cause.key], cause.check, real_figures.get(cause.key, (None, None)))
    yield from (results.get(name, claim) for name, claim in claims.items())


def _judge(
    rivals: Rivals, claims: dict[str, ClaimResult], counts: Bounds, windows: Bounds, findings: list[Finding]
) -> Iterator[tuple[str, ClaimResult]]:
    limit = rivals.limit
    count = measured(claims["burst" if limit.burst else "requests"], counts, above=limit.overshoot)
    if count.status == CONFIRMED and rivals.may_charge_listings:
        count = settled(count, False)
    window = measured(claims["per"], windows, DURATION_ERROR)
    is_measured = count.status == window.status == CONFIRMED
    yield from (("per", window), ("burst" if limit.burst else "requests", count))
    if limit.behaviour == "stepped-bucket":
        steps = count_bounds(
            lambda step: rivals.excludes(requests=int(step), overshoot=0), limit.requests, False, limit.overshoot
        )
        yield "requests", measured(claims["requests"], steps, above=limit.overshoot)
    elif limit.burst:  # only the rate is left, which the two figures set together
        low, high = (limit.requests * limit.per / bound if bound else None for bound in reversed(windows))
        yield "requests", settled(replace(claims["requests"], low=low, high=high), window.status == CONFIRMED)

    def excluding(name: str, changes: list[dict[str, Any]], or_else: bool = False) -> tuple[str, ClaimResult]:
        is_known = is_measured or (name in ("scope", "counts") and count.status == CONFIRMED)
        return name, settled(claims[name], is_known and all(or_else or rivals.excludes(**each) for each in changes))

    yield excluding("algorithm", [each for each in rivals.other_algorithms() if _differs(limit, each["algorithm"])])
    if "refill" in claims:  # One token at a time comes back in the same way under either.
        yield excluding("refill", [{"refill": "smooth" if limit.refill == "steps" else "steps"}], limit.requests == 1)
    if "overshoot" in claims:
        yield "overshoot", settled(claims["overshoot"], count.status == CONFIRMED)
    if limit.align:
        yield excluding("align", [{"align": "clock" if limit.align == "first-request" else "first-request"}])
    if "scope" in claims:
        yield excluding("scope", [{"scope": scope} for _, scope in rivals.other_scopes()])
    if "counts" in claims:
        yield excluding("counts", [{"counts": "calls"}], or_else=not rivals.must_charge_set_up)
    if "rejections_charged" in claims:
        # A fast bucket's tokens cannot be timed one by one, but many rejections would have starved it.
        is_fast = limit.behaviour == "token-bucket" and limit.per / limit.requests < _SLOW_TOKEN
        is_pressed = is_fast and rivals.count_of(REJECTED) >= _ENOUGH_REJECTIONS
        opposite = {"rejections_charged": not limit.rejections_charged}
        yield excluding("rejections_charged", [opposite], is_pressed and not limit.rejections_charged)
    for name in ("retry_hint", "quota_headers", "on_store_outage"):
        if name in claims:
            yield name, resting_on(claims[name], findings)


def _differs(limit: Limit, algorithm: str) -> bool:
    """With very few slots, some algorithms give the same replies."""
    if "sliding-counter" in (limit.algorithm, algorithm):
        return limit.capacity > 3
    return limit.capacity > 1 or limit.requests > 1
