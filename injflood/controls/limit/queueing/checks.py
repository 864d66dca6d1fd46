"""The checks on a declared queue: its length, and the retry hint that it gives when it is full."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from injflood.checks.analysis import Analysis
from injflood.checks.findings import FAIL, PASS, ClaimResult, Finding
from injflood.checks.measuring import refuted, resting_on, settled
from injflood.checks.view import View, plural
from injflood.controls.control import Result
from injflood.controls.limit.advice import plan_lines
from injflood.controls.limit.checks import check_limits
from injflood.controls.limit.experiments import name_for
from injflood.controls.limit.keys import claims_of
from injflood.controls.limit.queueing.experiments import QUEUE
from injflood.controls.limit.queueing.length import Length
from injflood.controls.limit.queueing.settling import settle
from injflood.controls.limit.queueing.undeclared import CHECK, check_for_a_queue
from injflood.controls.limit.queueing.waits import Waits
from injflood.history import Record
from injflood.plan import Limit

_HINT_ROUNDING = 1.0


def check_limits_and_queues(analysis: Analysis) -> Iterator[Result]:
    """All checks of the limits, with waits as evidence wherever the plan declares a queue."""
    view, limits = analysis.view, analysis.view.plan.expect.limit
    if not any(limit.queue for limit in limits):
        yield from check_for_a_queue(analysis)
        yield from check_limits(analysis)
        return
    waits = Waits(analysis.decisions, limits)
    timed = Analysis(view, analysis.causes, analysis.with_figures)
    timed.quotas = settle(waits)
    timed.decisions = timed.quotas.decisions
    results = list(check_limits(timed))
    has_failed = any(isinstance(each, Finding) and each.verdict == FAIL and each.priority == 0 for each in results)
    claims: dict[str, ClaimResult] = {}
    findings = []
    for limit in filter(lambda each: each.queue, limits):
        length, declared = Length(waits, timed.quotas, limit), claims_of(view.plan, limit)
        finding, claim = _check_length(view, limit, length, declared["queue"])
        claims[claim.key] = claim
        is_due = view.was_due(name_for(QUEUE, view.plan, limit))
        findings += [finding] if is_due or finding.verdict == FAIL else []
        if limit.retry_hint and is_due:
            findings.append(_check_hint(view, limit, length))
            claims[declared["retry_hint"].key] = resting_on(declared["retry_hint"], findings[-1:])
    results = [claims.get(each.key, each) if isinstance(each, ClaimResult) else each for each in results]
    yield from _one_for_each_check([*results, *findings] if has_failed else [*findings, *results])


def _one_for_each_check(results: list[Result]) -> Iterator[Result]:
    """Several limits share a check, which reports the worst of them."""
    findings = [each for each in results if isinstance(each, Finding)]
    worst = sorted(findings, key=lambda each: (each.verdict != PASS, each.verdict == FAIL))
    chosen = {finding.id: finding for finding in worst}
    return (each for each in results if not isinstance(each, Finding) or chosen[each.id] is each)


def _check_length(view: View, limit: Limit, length: Length, declared: ClaimResult) -> tuple[Finding, ClaimResult]:
    expected = f"{limit.queue} requests over the limit wait, and any more are rejected"
    if limit.queue == "unbounded":
        expected = "requests over the limit wait, and none is rejected"
    claim = view.claim(CHECK, expected, name_for(QUEUE, view.plan, limit))
    crowd, refusal, places = length.largest_crowd, length.soonest_refusal, limit.policy.queue
    fewest, most = len(crowd), refusal and refusal.waiting
    if refusal and refusal.waiting < places:
        observed = f"a request was rejected while at most {plural(refusal.waiting, 'other')} waited"
        likely = "the queue is shorter than declared" if refusal.waiting else "the limiter has no queue"
        likely += f". If that is meant, {plan_lines(limit, {'queue': most})}"
        finding = claim.fails(observed, likely, refusal.records[-1:] + crowd)
        return finding, refuted(declared, CHECK, (min(fewest, refusal.waiting), most))
    if limit.queue != "unbounded" and length.proves_more_than(limit.queue):
        most = most if most and most >= fewest else None
        advice = "If that is meant" if most else "Raise queue to its length. If it has no bound"
        likely = f"the queue is longer than declared. {advice}, {plan_lines(limit, {'queue': most or 'unbounded'})}"
        return claim.fails(f"{fewest} requests waited at once", likely, crowd), refuted(declared, CHECK, (fewest, most))
    fewest = int(min(fewest, places))
    if limit.queue == "unbounded":
        # Some of the crowd are served while the rest are still on their way.
        is_shown, observed = (
            2 * fewest >= limit.policy.deepest_backlog,
            f"{fewest} waited at once, and none was rejected",
        )
    else:
        is_shown, observed = fewest == most == places, f"{fewest} waited at once, and the next was rejected"
    result = settled(replace(declared, low=fewest, high=most), is_shown)
    if is_shown:
        return claim.holds(observed), result
    seen = f"at least {fewest} waited at once" + (f", and at most {most}" if most else "")
    return claim.undecided(seen, "replies were too slow, or too many were lost, to count the queue exactly"), result


def _check_hint(view: View, limit: Limit, length: Length) -> Finding:
    """The queue has room again when its first request leaves, and the meter shows when that was."""
    name = name_for(QUEUE, view.plan, limit)
    claim = view.claim("limit.retry-hint", "the queue has room again when the retry hint says", name)
    held: list[Record] = []
    late = 0
    for quota in length.quotas:
        waiters = length.waiters(quota)
        ends = sorted(waiter.end for waiter in waiters)
        for rejection in length.rejections(quota):
            if (hint := rejection.retry_after) is None:
                likely = "it has neither a Retry-After header nor retry_after in its error data"
                return claim.fails("the rejection had no retry hint", likely, [rejection])
            if hint > limit.policy.time_to_a_slot + limit.memory + 2 * view.plan.expect.tick + _HINT_ROUNDING:
                observed = f"the hint was {hint:g} s, though the queue and the quota are empty long before that"
                return claim.fails(observed, "the hint is in milliseconds", [rejection], 1)
            ahead = ends[bisect_left(ends, view.earliest(rejection) - length.longest_grace) :]
            hinted = view.latest(rejection) + hint
            due = hinted + length.longest_grace
            if ahead and ahead[0] > due and not length.may_have_left(quota, rejection, due):
                observed = f"the queue was still full after the hinted {hint:.3g} s"
                return claim.fails(observed, "the hint is too short, or rounded down", [rejection], 3)
            if ahead and ahead[0] <= hinted:
                held.append(rejection)
            elif ahead and not hint % 1 and not length.may_have_left(quota, rejection, hinted):
                late += 1
    if late > len(held):
        return claim.undecided("most hints were a little too short", "they are rounded down, or the target was slow")
    if held:
        return claim.holds(f"a request had left the queue within the hinted {held[-1].retry_after:.3g} s", held[-1:])
    return claim.undecided("no rejection showed whether the queue has room when the hint says")
