"""Percentiles of the time to a reply: for answers, for refusals, and for a neighbour while another identity floods."""

import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace

from injflood.checks.analysis import Analysis
from injflood.checks.findings import CONFIRMED, REFUTED, ClaimResult, Finding
from injflood.checks.measuring import refuted, settled
from injflood.checks.soak.summary import Timings
from injflood.checks.view import View, plural
from injflood.controls.control import Control
from injflood.controls.flood import FLOOD, SOAK, flood_size
from injflood.history import ANSWERED, SILENT, UNKNOWN, Record
from injflood.plan import Plan, Target, format_duration
from injflood.plan.claims import LatencyBound
from injflood.schedule.draft import Draft, Turn
from injflood.schedule.pace import Pace
from injflood.schedule.steps import Step
from injflood.schedule.writer import Writer

NAME = "latency"
BESIDE_A_FLOOD = "neighbour-latency"
_MOST_FROM_THE_NEIGHBOUR = 100
_NOUNS = {"answers": "fresh answer", "refusals": "refusal", "neighbour": "answer to the neighbour"}


def _bounds(plan: Plan) -> list[LatencyBound]:
    assert plan.expect.latency
    return plan.expect.latency.bounds


def _declared(plan: Plan) -> Iterator[ClaimResult]:
    for bound in _bounds(plan):
        yield ClaimResult(key=bound.key, declared=bound.seconds, unit="seconds", checks=[bound.check])


def _experiments(plan: Plan, target: Target) -> Iterator[Draft]:
    """Answers and refusals are timed in the flood."""
    if own := [bound for bound in _bounds(plan) if bound.kind == "neighbour"]:
        settles = (own[0].check, *(bound.key for bound in own))
        turn = Turn.LAST if _may_open_breaker(plan) else Turn.USUAL
        yield Draft(BESIDE_A_FLOOD, _beside_a_flood, core=True, settles=settles, needs_neighbour=True, turn=turn)


def _may_open_breaker(plan: Plan) -> bool:
    """Only one that leaves the neighbour alone."""
    return bool(plan.expect.breaker and not plan.expect.shares_anything)


def _beside_a_flood(write: Writer) -> Iterator[Step]:
    """The flood's rate, with the neighbour's requests spread evenly through it and kept within its own limits."""
    total, _, seconds = flood_size(write.plan)
    own, neighbour = write.identities[:2]
    room = write.room((neighbour,))
    rate, count = total / seconds, max(1, min(_MOST_FROM_THE_NEIGHBOUR, total // 5, room // 2))
    if not _may_open_breaker(write.plan):
        total = int(max(2, min(total, room + write.spare_rejections / 2)))
    if any(limit.queue for limit in write.plan.expect.limit):
        total = max(2, min(total, room))
    others = max(1, total // count - 1)
    # The neighbour's first request comes before the flood has used up a quota that they share.
    before = min([others, *(limit.capacity // 2 for limit in write.plan.expect.limit if limit.is_shared)])
    turn = (own,) * before + (neighbour,) + (own,) * (others - before)
    total = min(count, total // 2) * len(turn)
    rejections = max(0, total - room)
    yield write.send("flood", total, identities=turn, in_turn=False, pace=Pace(total / rate), rejections=rejections)
    if write.spare_rejections < 0:
        write.opened_at = write.now


def _checks(analysis: Analysis) -> Iterator[Finding | ClaimResult]:
    view = analysis.view
    claims = dict(zip(_bounds(view.plan), _declared(view.plan), strict=True))
    for kind in dict.fromkeys(bound.kind for bound in claims):
        experiments = [
            name for name in ([BESIDE_A_FLOOD] if kind == "neighbour" else [FLOOD, SOAK]) if view.was_due(name)
        ]
        if experiments:
            calls, timings = [call for name in experiments for call in view.of(name)], Timings()
            if view.soak and SOAK in experiments:
                calls, timings = view.soak.without(calls), deepcopy(view.soak.timings[kind])
            timings.add(*_sample(view, kind, calls))
            results = {bound: _measure(bound, claims[bound], timings) for bound in claims if bound.kind == kind}
            yield _finding(view, results, timings, experiments)
            yield from results.values()


def time_a_stretch(view: View, rejections: list[Record], timings: dict[str, Timings]) -> None:
    """Adds a stretch of a long soak, whose view lacks `rejections`."""
    for kind, each in timings.items():
        replies, missing = _sample(view, kind, view.calls)
        each.add(replies + rejections if kind == "refusals" else replies, missing)


def _sample(view: View, kind: str, calls: list[Record]) -> tuple[list[Record], int]:
    """The replies of this kind, and how many requests without a reply may have been due one."""
    if kind == "neighbour":
        flooder = min(calls, key=lambda call: call.id).identity if calls else ""
        calls = [call for call in calls if call.identity != flooder]
    lost = [call for call in calls if call.outcome == UNKNOWN]
    if kind == "refusals":
        refusals = [call for call in calls if view.is_refused(call) and call.outcome != SILENT]
        return refusals, sum(not view.called_provider(call) for call in lost)
    # A replay is so quick that it would hide slow answers.
    later = {copy.id for group in view.duplicates for copy in group[1:]} if view.plan.expect.replay else set()
    answers = [
        call for call in calls if call.outcome == ANSWERED and (call.id not in later or view.called_provider(call))
    ]
    return answers, sum(view.called_provider(call) or not view.sees_tags for call in lost)


def _measure(bound: LatencyBound, claim: ClaimResult, timings: Timings) -> ClaimResult:
    """A failure leaves our own lag out, in sending and in reading. A pass counts it, and each missing reply as slow."""
    if not (replies := len(timings.lag)):
        return settled(claim, False)
    place, with_missing = _place(replies, bound.share), _place(replies + timings.missing, bound.share)
    low = max(0.0, timings.since_sent.least(place) - timings.lag[place])
    high = timings.since_intended[with_missing] if with_missing < replies else math.inf
    figures = low, high if high < math.inf else None
    if low > bound.seconds:
        return refuted(claim, bound.check, figures)
    return settled(replace(claim, low=figures[0], high=figures[1]), high <= bound.seconds)


def _place(count: int, share: float) -> int:
    """Among so many sorted values, that of the smallest which this share of them does not exceed."""
    return math.ceil(share * count - 1e-9) - 1


def _finding(view: View, results: dict[LatencyBound, ClaimResult], timings: Timings, names: list[str]) -> Finding:
    first = next(iter(results))
    limits = ", ".join(f"{bound.percentile} of at most {format_duration(bound.seconds)}" for bound in results)
    claim = view.claim(first.check, f"for each {_NOUNS[first.kind]}, {limits}", *names)
    replies, slowest = len(timings.lag), timings.slowest
    if not replies:
        return claim.undecided(f"there was no {_NOUNS[first.kind]} to time", "raise flood.total, or add a limit")
    figures = ", ".join(f"{bound.percentile} {1000 * (result.low or 0):,.0f} ms" for bound, result in results.items())
    observed, statuses = f"{figures}, of {plural(replies, 'request')}", {each.status for each in results.values()}
    if REFUTED in statuses:
        likely = "the flood holds up other identities" if first.kind == "neighbour" else "the target is slow under load"
        return claim.fails(observed, likely, slowest)
    if statuses == {CONFIRMED}:
        return claim.holds(observed)
    return claim.undecided(observed, "replies were lost, or requests left too late to tell", slowest)


CONTROL = Control(NAME, _experiments, (_checks,), claims=_declared)
