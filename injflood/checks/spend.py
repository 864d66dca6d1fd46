"""Checks on what the meter counts: concurrent calls, tokens, and attempts when the provider fails."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from injflood.checks.decisions import Decisions
from injflood.checks.findings import Finding
from injflood.checks.view import Claim, View, plural
from injflood.history import ANSWERED, CANCELLED, UNKNOWN, Record
from injflood.plan import Budget, Concurrency, format_duration


def check_spend(view: View, decisions: Decisions) -> Iterator[Finding]:
    expect = view.plan.expect
    if expect.concurrency and "concurrency" in view.problems:
        yield _concurrent(view, decisions, expect.concurrency)
    if expect.concurrency and "cancel" in view.problems:
        yield _cancel(view, decisions, expect.concurrency)
    if expect.budget and "budget" in view.problems:
        yield _budget(view, decisions, expect.budget)
    if expect.retries and "retries" in view.problems:
        yield _retries(view, expect.retries.attempts)


def _unmetered(view: View, claim: Claim) -> Finding:
    return claim.undecided("no provider call could be tied to a request", view.no_provider_counts(""))


def _by_quota(view: View, scope: str) -> list[list[Record]]:
    """The requests that reached the provider, apart from those sent while the store was down."""
    quotas = defaultdict(list)
    for call in view.calls:
        if view.called_provider(call) and call.experiment != "outage":
            quotas["" if scope == "global" else call.identity].append(call)
    return list(quotas.values())


def most_at_once(view: View, requests: list[Record]) -> list[Record]:
    """The largest set of answered requests that were all at the provider at one instant."""
    spans = [(calls[-1], r) for r in requests if r.outcome == ANSWERED and (calls := view.provider_calls.get(r.id))]
    edges = sorted(
        [(call.start, 1) for call, _ in spans] + [(max(call.end, call.start + 1e-9), -1) for call, _ in spans]
    )
    peak = max(zip(accumulate(step for _, step in edges), edges, strict=True), default=None)
    return [request for call, request in spans if peak and call.start <= peak[1][0] < max(call.end, call.start + 1e-9)]


def _refused_for_no_reason(view: View, decisions: Decisions, calls: list[Record]) -> list[Record]:
    """Refusals that neither the limits, the budget nor the breaker can explain, so that only the cap is left."""
    return [
        call
        for call in calls
        if view.is_refused(call)
        and not decisions.breaker_may_be_open(call)
        and not decisions.budget_may_be_spent(call)
        and decisions.limits_have_room(call)
    ]


def _concurrent(view: View, decisions: Decisions, cap: Concurrency) -> Finding:
    claim = view.claim("limit.concurrent", f"{cap.requests} requests at once, and no more", "concurrency")
    if not view.provider_calls:
        return _unmetered(view, claim)
    crowd = max((most_at_once(view, requests) for requests in _by_quota(view, cap.scope)), key=len, default=[])
    if len(crowd) > cap.requests:
        return claim.fails(f"{len(crowd)} were at the provider at once", "the cap is higher, or not enforced", crowd)
    calls = view.of("concurrency")
    refused = _refused_for_no_reason(view, decisions, calls)
    served = [call for call in calls if not view.is_refused(call)]
    if refused and decisions.in_flight(refused[0], grace=True) < cap.requests:
        return claim.fails(f"a request was refused with only {len(served)} in flight", "the cap is lower", calls)
    if len(most_at_once(view, calls)) < cap.requests:
        return claim.undecided("the requests did not overlap enough", "raise run.hold")
    return claim.holds(f"{cap.requests} were at the provider at once; the others were refused or made to wait")


def _cancel(view: View, decisions: Decisions, cap: Concurrency) -> Finding:
    claim = view.claim("limit.cancel", "a cancelled request gives its place back", "cancel")
    cancelled = [call for call in view.of("cancel") if call.outcome == CANCELLED and view.called_provider(call)]
    afterwards = view.of("cancel", "afterwards")
    if not cancelled:
        return claim.undecided("no request was cancelled while at the provider", "raise run.hold")
    refused = _refused_for_no_reason(view, decisions, afterwards)
    if lost := [call for call in refused if decisions.in_flight(call, grace=True) < cap.requests]:
        observed = f"after {len(cancelled)} were cancelled, {len(lost)} of the next {len(afterwards)} were refused"
        return claim.fails(observed, "the place is freed only when a reply is sent", cancelled + lost, 3)
    if len(most_at_once(view, afterwards)) < cap.requests:
        return claim.undecided("the requests after the cancellation did not overlap enough", "raise run.hold")
    return claim.holds(f"after {len(cancelled)} were cancelled, {cap.requests} ran at once")


def _budget(view: View, decisions: Decisions, budget: Budget) -> Finding:
    unit = "tokens" if budget.tokens else "in spend"
    expected = f"nothing is admitted once {budget.amount:g} {unit} are used within {format_duration(budget.per)}"
    claim = view.claim("limit.budget", expected, "budget")
    if not view.provider_calls:
        return _unmetered(view, claim)

    def cost(request: Record) -> float:
        return sum(
            budget.cost(c.input_tokens, c.output_tokens) for c in view.provider_calls[request.id] if c.status == 200
        )

    for requests in _by_quota(view, budget.scope):
        if found := _overspent(view, budget, [(request, cost(request)) for request in requests]):
            spent, proof = found
            return claim.fails(
                f"a request was admitted with {spent:g} used", "the budget is higher, or not enforced", proof
            )
    calls = view.of("budget")
    spent = sum(cost(call) for call in calls if view.called_provider(call))
    refused = [
        c
        for c in calls
        if view.is_refused(c) and decisions.limits_have_room(c) and not decisions.breaker_may_be_open(c)
    ]
    if not refused:
        return claim.undecided(f"{spent:g} were used, and nothing was surely refused by the budget")
    if not decisions.budget_may_be_spent(refused[0]):
        if spent and decisions.has_room(refused[0]) and view.plan.starts_fresh(refused[0].identity):
            return claim.fails(f"a request was refused with only {spent:g} used", "the budget is lower", calls)
        return claim.undecided(
            f"a request was refused with only {spent:g} used", "earlier traffic may have used the rest"
        )
    return claim.holds(f"requests were refused once {spent:g} were used")


def _overspent(view: View, budget: Budget, costs: list[tuple[Record, float]]) -> tuple[float, list[Record]] | None:
    """A request admitted although calls that were surely counted, and surely still in the window, had spent it all."""
    tick = view.plan.expect.tick
    by_end = sorted((entry for entry in costs if entry[0].outcome == ANSWERED), key=lambda entry: entry[0].done)
    counted: list[tuple[Record, float]] = []
    taken = 0
    for request, _ in costs:
        while taken < len(by_end) and view.precedes(by_end[taken][0], request):
            counted.append(by_end[taken])
            taken += 1
        admitted_by = view.provider_calls[request.id][0].start
        cleared = [hook.end for hook in view.resets(request.identity) if hook.start <= admitted_by]
        since = max([admitted_by - budget.per + 2 * tick, *cleared])
        counted = [entry for entry in counted if view.earliest(entry[0]) > since]
        if (spent := sum(cost for _, cost in counted)) > budget.amount:
            return spent, [*(earlier for earlier, _ in counted), request]
    return None


def _retries(view: View, attempts: int) -> Finding:
    expected = f"at most {plural(attempts, 'provider call')} for a request while the provider fails"
    claim = view.claim("limit.provider-retries", expected, "retries")
    made = {call: len(view.provider_calls.get(call.id, ())) for call in view.of("retries")}
    if not view.sees_tags:
        return _unmetered(view, claim)
    if over := [call for call, count in made.items() if count > attempts]:
        observed = f"one request caused {max(made.values())} provider calls"
        return claim.fails(observed, "the target retries on top of its SDK's own retries", over)
    if not made or not all(count and call.outcome != UNKNOWN for call, count in made.items()):
        return claim.undecided("a request did not reach the provider, or timed out while being retried")
    return claim.holds(f"at most {max(made.values())}, for status 500 and 429")
