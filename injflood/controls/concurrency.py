"""The cap on requests in flight."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from injflood.checks.analysis import Analysis
from injflood.checks.attribution import Attribution, Chance, Refuser
from injflood.checks.findings import REFUTED, ClaimResult, Finding
from injflood.checks.measuring import refuted, settled
from injflood.checks.view import OPEN_ENDED, Effects, View, by_owner, owner_of
from injflood.controls.control import Control
from injflood.history import ANSWERED, CANCELLED, Record
from injflood.plan import Concurrency, Plan, Target
from injflood.schedule.draft import Draft, Turn, needs_meter, needs_slots
from injflood.schedule.faults import until_served
from injflood.schedule.pace import TOGETHER
from injflood.schedule.quotas import quotas_of
from injflood.schedule.steps import Step, Wait
from injflood.schedule.writer import Writer

NAME = CONCURRENCY = "concurrency"
CANCEL = "cancel"
TWO_CROWDS = "concurrency-neighbour"
CHECK = "limit.concurrent"
_CROWD = "together"
_KEY = "expect.concurrency."
_OVER_THE_CAP = 2
_USUAL_PROBES = 3
_RELEASE_SECONDS = 1.0


def _cap(plan: Plan) -> Concurrency:
    assert plan.expect.concurrency
    return plan.expect.concurrency


def _declared(plan: Plan) -> Iterator[ClaimResult]:
    cap = _cap(plan)
    yield ClaimResult(key=_KEY + "requests", declared=cap.requests, unit="requests", checks=[CHECK])
    if len(plan.identities) > 1 or cap.scope == "global":
        yield ClaimResult(key=_KEY + "scope", declared=cap.scope, checks=[CHECK])


def _experiments(plan: Plan, target: Target) -> Iterator[Draft]:
    size = _cap(plan).requests
    needs = needs_meter(plan) or _needs_slots(plan, size + 1)
    yield Draft(CONCURRENCY, _crowd, needs, core=True, settles=(CHECK, _KEY + "requests"))
    # A breaker may take the cancels for provider failures, and then refuse every other experiment.
    is_last = plan.run.is_complete
    needs_room, turn = needs_meter(plan) or _needs_slots(plan, size), Turn.FAULTS if is_last else Turn.USUAL
    yield Draft(CANCEL, _cancel, needs_room, settles=("limit.cancel",), turn=turn, alone=is_last)
    yield Draft(TWO_CROWDS, _two_crowds, needs, settles=(_KEY + "scope",), needs_neighbour=True)


def _needs_slots(plan: Plan, count: int) -> str:
    is_in_reach = all(limit.capacity >= count for limit in plan.expect.limit if limit.is_shared)
    return "" if is_in_reach and 1 < _senders(plan, count) <= len(plan.identities) else needs_slots(plan, count)


def _senders(plan: Plan, count: int) -> int:
    """How many identities it takes to put so many requests under a global cap, each within its own limits."""
    own = [quota.requests_in(quota.size - quota.set_up_cost) for quota in quotas_of(plan) if not quota.is_shared]
    if not (plan.run.is_complete and _cap(plan).scope == "global" and needs_slots(plan, count) and own):
        return 1
    return math.ceil(count / max(1, min(own)))


def _crew(write: Writer, count: int, fewest: int = 1) -> tuple[str, ...]:
    """Where it takes several, twice as many leave slots to spare, so that no limit can explain a refusal."""
    senders = _senders(write.plan, count)
    return write.identities[: max(fewest, 2 * senders if senders > 1 else 1)]


def _checks(analysis: Analysis) -> Iterator[Finding | ClaimResult]:
    view = analysis.view
    if view.was_due(CONCURRENCY) or view.was_due(TWO_CROWDS):
        finding, wrong = _check_crowd(analysis)
        yield finding
        yield from _claims(analysis, finding, wrong)
    if view.was_due(CANCEL):
        yield _check_cancel(analysis)


def check_a_stretch(crowd: View) -> tuple[Refuser, list[Finding | ClaimResult]]:
    """For the requests that were not refused around a stretch of a long soak: what they explain, and what they fail."""
    analysis = Analysis(crowd, Attribution(crowd, {}))
    finding, wrong = _check_crowd(analysis)
    claims = [claim for claim in _claims(analysis, finding, wrong) if claim.status == REFUTED] if wrong else []
    return _refuser(crowd, analysis.causes), [finding, *claims] if wrong else []


def _close_breakers(write: Writer, crew: tuple[str, ...], crowd: int) -> Iterator[Step]:
    """By the time that a run asks again, a breaker may be half-open, and would refuse most of the crowd."""
    breakers = write.plan.expect.breakers
    if write.attempt and breakers:
        for _ in range(max(_USUAL_PROBES, *(each.probes or 0 for each in breakers))):
            yield from write.make_room(len(crew), crew)
            yield write.send("first", len(crew), identities=crew)
        yield Wait(write.margin)
        yield from write.make_room(crowd + len(crew), crew)


def _crowd(write: Writer) -> Iterator[Step]:
    size = _cap(write.plan).requests
    crew = _crew(write, size + 1)
    yield from _close_breakers(write, crew, size + _OVER_THE_CAP)
    # One slot of each limit stays free, so that no limit can explain a refusal.
    over = int(max(1, min(_OVER_THE_CAP, write.room(crew) - size - 1, write.spare_rejections)))
    hold, replicas = 2 * write.plan.run.hold, tuple(range(len(write.target.urls)))
    yield write.send(
        _CROWD, size + over, identities=crew, pace=TOGETHER, provider_hold=hold, replicas=replicas, rejections=over
    )


def _two_crowds(write: Writer) -> Iterator[Step]:
    """One more than the cap, from two or more identities that each keep within it."""
    count, hold = _cap(write.plan).requests + 1, 2 * write.plan.run.hold
    crew = _crew(write, count, 2)
    yield from _close_breakers(write, crew, count)
    yield write.send(
        _CROWD,
        count,
        identities=crew,
        in_turn=False,
        pace=TOGETHER,
        provider_hold=hold,
        rejections=1,
    )


def _check_crowd(analysis: Analysis) -> tuple[Finding, str]:
    """The finding, and the key that is wrong if it fails."""
    view, cap = analysis.view, _cap(analysis.view.plan)
    claim = view.claim(CHECK, f"{cap.requests} requests at once, and no more", CONCURRENCY).resting_on_meter()
    if not view.provider_calls:
        return claim.unmetered(), ""
    crowd = _largest_crowd(view, cap.scope)
    if len(crowd) > cap.requests:
        is_split = len(_largest_crowd(view, "identity")) == cap.requests
        likely = "each identity has a cap of its own" if is_split else "the cap is higher, or not enforced"
        if not is_split and max(Counter(call.replica for call in crowd).values()) <= cap.requests:
            likely += ", or each replica has one of its own"
        return claim.fails(
            f"{len(crowd)} were at the provider at once", likely, crowd, 1
        ), "scope" if is_split else "requests"
    for name, likely, key in (
        (CONCURRENCY, "the cap is lower", "requests"),
        (TWO_CROWDS, "the identities share one cap", "scope"),
    ):
        calls = view.of(name, _CROWD)
        if _unexplained(analysis, calls):
            served = sum(not view.is_refused(call) for call in calls)
            # A place that is missing before any call has broken also explains those that are missing afterwards.
            is_early = all(call.status == 200 for call in view.meter.calls if call.start < calls[0].sent)
            observed = f"a request was refused with only {served} in flight"
            return claim.fails(observed, likely, calls, -3 if is_early and served else -1), key
    if len(view.most_at_once(view.of(CONCURRENCY, _CROWD))) < cap.requests and view.was_due(CONCURRENCY):
        return claim.undecided("the requests did not overlap enough", "raise run.hold"), ""
    return claim.holds(f"{cap.requests} were at the provider at once; the others were refused or made to wait"), ""


def _largest_crowd(view: View, scope: str) -> list[Record]:
    return max(map(view.most_at_once, by_owner(view.paid_calls, scope).values()), key=len, default=[])


def _was_held_back(analysis: Analysis, calls: list[Record]) -> bool:
    """Whether the cap was full, and kept one more of these requests from the provider."""
    view = analysis.view
    crowd = view.most_at_once(calls)
    first_end = min((view.provider_calls[call.id][-1].end for call in crowd), default=0.0)
    return len(crowd) == _cap(view.plan).requests and any(
        analysis.causes.of_others(call, NAME) < Chance.REAL
        if view.is_refused(call)
        else call.outcome == ANSWERED and call.sent < first_end
        for call in calls
        if call not in crowd
    )


def _claims(analysis: Analysis, finding: Finding, wrong: str) -> Iterator[ClaimResult]:
    view, cap = analysis.view, _cap(analysis.view.plan)
    count, *scope = _declared(view.plan)
    senders = {call.identity for call in view.of(CONCURRENCY, _CROWD)}
    most = len(_largest_crowd(view, cap.scope if len(senders) > 1 else "identity"))
    is_exact = _was_held_back(analysis, view.of(CONCURRENCY, _CROWD))
    if wrong == "requests":
        yield refuted(count, CHECK, (most, most if most < cap.requests else None))
    else:
        yield settled(replace(count, low=most or None, high=most if is_exact else None), is_exact)
    for claim in scope:
        pair = view.of(TWO_CROWDS, _CROWD)
        is_shown = (
            _was_held_back(analysis, pair) if cap.scope == "global" else len(view.most_at_once(pair)) > cap.requests
        )
        yield refuted(claim, CHECK) if wrong == "scope" else settled(claim, is_shown)


def _cancel(write: Writer) -> Iterator[Step]:
    count, hold = _cap(write.plan).requests, write.plan.run.hold
    crew = _crew(write, count)
    yield write.send("cancelled", count, identities=crew, pace=TOGETHER, provider_hold=3 * hold, cancel_after=2 * hold)
    yield Wait(2 * hold + _RELEASE_SECONDS + write.margin)
    if write.plan.run.is_complete:
        yield from until_served(write, "served", or_end=False)
        yield Wait(write.margin)
    yield from write.make_room(count, crew)
    yield write.send("afterwards", count, identities=crew, pace=TOGETHER, provider_hold=hold)


def _check_cancel(analysis: Analysis) -> Finding:
    view, cap = analysis.view, _cap(analysis.view.plan)
    claim = view.claim("limit.cancel", "a cancelled request gives its place back", CANCEL)
    cancelled = [call for call in view.of(CANCEL) if call.outcome == CANCELLED and view.called_provider(call)]
    afterwards = view.of(CANCEL, "afterwards")
    if not cancelled:
        return claim.undecided("no request was cancelled while at the provider", "raise run.hold")
    lost = _unexplained(analysis, afterwards)
    if lost and len(lost) <= len(_unexplained(analysis, view.of(CANCEL, "cancelled"))):
        why = "another failing check gives the cause"
        return claim.undecided("as many were refused before the cancellation as after it", why, blocked_by=(CHECK,))
    if lost:
        observed = f"after {len(cancelled)} were cancelled, {len(lost)} of the next {len(afterwards)} were refused"
        # If every place was there before and none is now, this also explains what other checks find afterwards.
        priority = -3 if len(cancelled) == len(afterwards) and not any(map(view.called_provider, afterwards)) else 0
        return claim.fails(observed, "the place is freed only when a reply is sent", cancelled + lost, priority)
    if len(view.most_at_once(afterwards)) < cap.requests:
        return claim.undecided("the requests after the cancellation did not overlap enough", "raise run.hold")
    return claim.holds(f"after {len(cancelled)} were cancelled, {cap.requests} ran at once")


def _unexplained(analysis: Analysis, calls: list[Record]) -> list[Record]:
    return [call for call in calls if analysis.view.is_refused(call) and not analysis.causes.of_others(call)]


def _refuser(view: View, causes: Attribution) -> Refuser:
    cap = _cap(view.plan)

    def freed_at(if_lost: float, record: Record) -> float:
        if record.outcome not in OPEN_ENDED:
            return view.latest(record)
        calls = view.provider_calls.get(record.id)
        return max(view.latest(record), calls[-1].end) if calls else view.latest(record) + if_lost

    holders = by_owner([call for call in view.calls if not view.is_refused(call)], cap.scope)
    # A request that we gave up on may hold its place for ever, but hardly does after one more timeout.
    moments = (view.earliest, partial(freed_at, view.target.timeout), partial(freed_at, math.inf))
    places = {owner: [sorted(map(moment, held)) for moment in moments] for owner, held in holders.items()}

    def chance(refusal: Record) -> Chance:
        starts, ends, latest_ends = places.get(owner_of(refusal, cap.scope), [[], [], []])
        started, sent = bisect_right(starts, view.latest(refusal)), view.earliest(refusal)
        if started - bisect_left(ends, sent) >= cap.requests:
            return Chance.REAL
        # A place may be freed a moment after its reply was sent.
        lingering = started - bisect_left(latest_ends, sent - view.plan.run.margin)
        return Chance.SLIGHT if lingering >= cap.requests else Chance.NONE

    return Refuser(chance, may_precede_store=True)


_EFFECTS = dict.fromkeys((CONCURRENCY, CANCEL, TWO_CROWDS), Effects(judges_refusals=True))
CONTROL = Control(NAME, _experiments, (_checks,), _refuser, _EFFECTS, claims=_declared)
