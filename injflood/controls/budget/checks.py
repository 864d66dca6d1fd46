"""Judge each budget, say what is wrong with one that fails, and measure its figures."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from injflood.checks.analysis import Analysis
from injflood.checks.attribution import Attribution, Chance, Refuser
from injflood.checks.findings import FAIL, INCONCLUSIVE, PASS, ClaimResult, Finding, NotTested
from injflood.checks.measuring import (
    BUDGET_ERROR,
    DURATION_ERROR,
    amount_bounds,
    measured,
    refuted,
    resting_on,
    search,
    settled,
)
from injflood.checks.trust import base_name
from injflood.checks.view import View
from injflood.controls.budget.book import Book
from injflood.controls.budget.keys import AMOUNT, CHECK, CROWD, CROWD_CHECK, NAME, PROBE, SHAPES, TOGETHER, claims_of
from injflood.controls.budget.models import MODELS
from injflood.controls.budget.readings import Breach, Reading, Readings, Refused
from injflood.history import ANSWERED, Record
from injflood.history.marks import RPC_BATCH_STEP
from injflood.plan import Budget, format_duration

_STEP = 0.012
"""Experiments pass a budget's threshold in steps of about this share."""
_WAYS_IN: dict[str, Callable[[Record], bool]] = {
    "a batch": lambda request: request.step == RPC_BATCH_STEP,
    "another replica": lambda request: request.replica > 0,
}


@dataclass(frozen=True)
class _Budgets(Refuser):
    books: tuple[Book, ...] = ()


def refuser(view: View, causes: Attribution) -> Refuser:
    books = tuple(Book(view, budget, number) for number, budget in enumerate(view.plan.expect.budgets, 1))

    def chance(refusal: Record) -> Chance:
        if any(book.may_have_refused(refusal) for book in books):
            return Chance.REAL
        return Chance.SLIGHT if any(book.may_have_reserved_it_all(refusal) for book in books) else Chance.NONE

    return _Budgets(chance, books=books)


class _Fault(NamedTuple):
    key: str
    likely: str
    real: Reading | None = None
    """A budget that does fit the history."""


def check(analysis: Analysis) -> Iterator[Finding | ClaimResult | NotTested]:
    view, budgets = analysis.view, analysis.causes.refusers[NAME]
    assert isinstance(budgets, _Budgets)
    findings: list[Finding] = []
    for book in budgets.books:
        if not any(map(view.was_due, book.experiments.values())):
            continue
        readings = Readings(book, [other for other in budgets.books if other is not book], analysis.causes)
        breach = readings.breach(readings.declared)
        fault = _diagnose(readings, breach) if breach else None
        own = [_check_amount(readings, breach, fault)]
        if view.provider_calls and not breach and (crowd := _check_crowd(readings)):
            if crowd.verdict == INCONCLUSIVE and not (view.plan.run.complete or view.plan.run.chosen):
                yield NotTested(view.target.name, book.experiments[CROWD], f"another try: {crowd.observed}")
            else:
                own.append(crowd)
        findings += own
        if view.provider_calls:
            is_proven = own[0].verdict == FAIL
            yield from _claims(readings, fault, own) if is_proven or not fault else _left_open(book)
    for check_id in (CHECK, CROWD_CHECK):
        if same := [finding for finding in findings if finding.id == check_id]:
            yield min(same, key=lambda finding: (FAIL, INCONCLUSIVE, PASS).index(finding.verdict))


def _shown(budget: Budget, amount: float) -> str:
    return f"{amount:,.0f} tokens" if budget.tokens else f"{amount:.4g} in spend"


def _check_amount(readings: Readings, breach: Breach | None, fault: _Fault | None) -> Finding:
    book, declared = readings.book, readings.declared
    view, budget = book.view, book.budget
    expected = f"requests are admitted until {_shown(budget, budget.amount)} are used in {format_duration(budget.per)}"
    claim = view.claim(CHECK, expected, book.experiments[AMOUNT], book.experiments[SHAPES]).resting_on_meter()
    if not view.provider_calls:
        return claim.unmetered()
    if breach and fault:
        what = "admitted with" if breach.side > 0 else "refused with at most"
        observed = f"a request was {what} {_shown(budget, breach.used)} used"
        if fault.real and fault.real.algorithm != budget.algorithm:
            observed = f"no {budget.algorithm} of that size gives these admissions and refusals"
        if _may_be_a_reserve(book, breach):
            return claim.undecided(observed, _RESERVES_UNASKED, _evidence(breach))
        # A refusal that no other budget explains either may be the fault of another control.
        return claim.fails(observed, fault.likely, _evidence(breach), 1 if breach.side > 0 or fault.real else 3)
    credible = readings.credible(declared)
    used = [_used_before(readings, each) for each in credible]
    if not used and not view.was_due(book.experiments[AMOUNT]):
        return claim.holds("nothing was admitted beyond it")
    if not used and readings.refused:
        least = min(readings.most_used(declared, each.request) for each in readings.refused)
        observed = f"a request was refused with at most {_shown(budget, least)} used"
        return claim.undecided(observed, "earlier traffic may have used the rest")
    if not used:
        return claim.undecided("nothing was surely refused by the budget")
    if min(used) > (1 + BUDGET_ERROR) * budget.amount:
        return claim.undecided("more than the budget was used before a refusal, unless a window ended meanwhile")
    if view.plan.run.is_complete and not _refused_every_shape(readings):
        return claim.undecided("a shape of the call in target.vary was not seen to be refused by the budget")
    for way_in, is_of in _WAYS_IN.items():
        if view.plan.run.is_complete and not _was_charged(readings, is_of):
            return claim.undecided(f"{way_in} served requests, and the budget was not seen to run out that much sooner")
    return claim.holds("requests were refused once it was used")


def _used_before(readings: Readings, refused: Refused) -> float:
    return readings.most_used(readings.declared, refused.request) - refused.like.cost


def _may_be_a_reserve(book: Book, breach: Breach) -> bool:
    """A target that sets no max_tokens may still hold tokens back for a reply, and refuse that much too soon."""
    asks_for_none = not any(charge.reply for charge in book.charges)
    shortfall = book.budget.amount - breach.used
    return (
        breach.side < 0 and asks_for_none and 0 < shortfall <= book.most_unseen + BUDGET_ERROR * book.budget.amount / 4
    )


def _refused_every_shape(readings: Readings) -> bool:
    book = readings.book
    refused = {each.request.body for each in readings.refused}
    return all(each.body in refused for each in book.view.of(book.experiments[SHAPES]) if each.step.endswith(PROBE))


def _was_charged(readings: Readings, is_of: Callable[[Record], bool]) -> bool:
    """A window's edge can explain a refusal that came late, so one must have come on time."""
    book = readings.book
    requests = (each for attempt in book.attempts() for each in attempt if is_of(each))
    served = {each.experiment for each in requests if each.outcome == ANSWERED}
    return not served or any(
        _used_before(readings, each) <= (1 + BUDGET_ERROR) * book.budget.amount
        for each in readings.refused
        if each.request.experiment in served and each.is_probe
    )


def _evidence(breach: Breach) -> list[Record]:
    request = breach.request
    before = [each.request for each in breach.account.possible.charges if each.earliest <= request.done]
    return [*([each for each in before if each.experiment == request.experiment] or before), request]


def _diagnose(readings: Readings, breach: Breach) -> _Fault:
    """The one change to the declared budget that fits the history."""
    book, declared = readings.book, readings.declared
    view, budget = book.view, book.budget
    for key, likely, rival in _other_scopes(view, declared):
        if not readings.breach(rival, readings.refused):
            return _Fault(key, likely, rival)
    if breach.side > 0 and base_name(breach.request.experiment) == book.experiments[SHAPES]:
        lowest = readings.lowest_refusal(declared, readings.refused)
        if lowest <= (1 + BUDGET_ERROR) * budget.amount:
            return _Fault("amount", "a shape of the call in target.vary, such as a streamed one, is not charged")
    batched = [call for call in view.of(breach.request.experiment, RPC_BATCH_STEP) if call.outcome == ANSWERED]
    if breach.side > 0 and batched:
        lowest = readings.lowest_refusal(declared, readings.refused)
        if breach.request in batched or lowest <= (1 + BUDGET_ERROR) * budget.amount:
            return _Fault("amount", "the calls in a JSON-RPC batch are not held to the budget, or not charged to it")
    # Earlier traffic could explain some refusals, so a change that needs that excuse is the last resort.
    fault = _other_figure(readings, readings.refused) or _other_figure(readings, None)
    return fault or _Fault("amount", "the target counts tokens or prices in another way, or has another window")


def _other_figure(readings: Readings, evidence: list[Refused] | None) -> _Fault | None:
    declared = readings.declared

    def side(**changes: Any) -> int:
        breach = readings.breach(declared._replace(**changes), evidence)
        return breach.side if breach else 0

    if amount := search(lambda amount: side(amount=amount), declared.amount, False):
        likely = "the budget is higher, or not enforced" if amount > declared.amount else _LOWER
        return _Fault("amount", likely, declared._replace(amount=amount))
    if per := search(lambda per: -side(per=per), declared.per, False):
        likely = "its window is shorter" if per < declared.per else "its window is longer, or it never comes back"
        return _Fault("per", likely, declared._replace(per=per))
    if fitting := [algorithm for algorithm in MODELS if not side(algorithm=algorithm)]:
        lines = " or ".join(f'algorithm = "{algorithm}"' for algorithm in fitting)
        likely = f"it fits another model. If that is meant, set {lines}"
        return _Fault("algorithm", likely, declared._replace(algorithm=fitting[0]))
    return None


_RESERVES_UNASKED = "the budget is a little lower, or the target reserves tokens for a reply. Make it send max_tokens"
_LOWER = "the budget is lower, or the target reserves more for a reply than the max_tokens that it asks for"


def _other_scopes(view: View, reading: Reading) -> Iterator[tuple[str, str, Reading]]:
    if len(view.plan.identities) > 1 and reading.scope == "global":
        yield "scope", "each identity has a budget of its own", reading._replace(scope="identity")
    elif len(view.plan.identities) > 1:
        yield "scope", "the identities share one budget", reading._replace(scope="global")
    if view.target.replicas:
        yield "amount", "each replica counts on its own", reading._replace(scope=f"{reading.scope}+replica")


def _check_crowd(readings: Readings) -> Finding | None:
    book = readings.book
    view, budget, name = book.view, book.budget, book.experiments[CROWD]
    if budget.overshoot == "unbounded":
        return None
    allowed = _shown(budget, budget.amount + budget.overshoot)
    claim = view.claim(CROWD_CHECK, f"calls in flight together spend {allowed} and at most one call more", name)
    if breach := readings.overspent_in_flight(budget.overshoot):
        running = breach.account.sure.charges
        later = sum(each.cost for each in running if breach.request.sent < each.earliest < breach.request.done)
        likely = 'tokens are counted only when a call ends. Reserve them first, or declare overshoot = "unbounded"'
        return claim.fails(f"they spent {_shown(budget, breach.used + later)}", likely, _evidence(breach), 1)
    if not view.was_due(name):
        return None
    claim, cap = claim.resting_on_meter(), view.plan.expect.concurrency
    crowd = [request for request in view.of(name) if request.step.endswith(TOGETHER)]
    admitted = sum(request.outcome == ANSWERED for request in crowd)
    refused = any(view.is_refused(each) and readings.chance_of_others(each) < Chance.REAL for each in crowd)
    # A target that refuses a call which would cross the budget cannot overspend with only two.
    if refused and (admitted or len(crowd) == 2):
        return claim.holds(f"{admitted} of {len(crowd)} were admitted, and the others refused")
    if cap and budget.overshoot and admitted == cap.requests:
        return claim.holds(f"the {admitted} that the cap allows kept within it")
    return claim.undecided("the crowd did not meet the end of the budget")


def _claims(readings: Readings, fault: _Fault | None, findings: list[Finding]) -> Iterator[ClaimResult]:
    book, view = readings.book, readings.book.view
    claims = claims_of(view.plan, book.budget, book.number)
    real = fault.real if fault else readings.declared
    results = _measure(readings, real, claims) if real else {}
    if "overshoot" in claims:
        results["overshoot"] = resting_on(claims["overshoot"], findings)
    for name, claim in claims.items():
        result = results.get(name) or settled(claim, False)
        is_measured = fault and fault.real and fault.real.scope == book.budget.scope
        bounds = (result.low, result.high) if is_measured else (None, None)
        yield refuted(result, CHECK, bounds) if fault and name == fault.key else result


def _left_open(book: Book) -> Iterator[ClaimResult]:
    claims = claims_of(book.view.plan, book.budget, book.number).values()
    return (settled(claim, False, "a target that sends max_tokens with each call") for claim in claims)


def _measure(readings: Readings, real: Reading, claims: dict[str, ClaimResult]) -> dict[str, ClaimResult]:
    """Each figure's range, if the others are as in a budget that fits."""
    book, amount = readings.book, real.amount
    evidence = readings.credible(real)
    lowest = readings.lowest_refusal(real, evidence)
    probes = (each.like.reservation(book.reply_reserve.least) for each in evidence if each.is_probe)
    reserved = min(probes, default=0.0)

    def excludes_amount(other: float) -> bool:
        if other > amount:
            return other > lowest
        rival = real._replace(amount=other, threshold=(0.0, other - reserved), is_rival=True)
        if lowest == math.inf or readings.breach(rival, evidence):
            return lowest < math.inf
        # A lower fixed window fits one short fill only if an edge cut just the missing amount off its start.
        as_logs = [each._replace(algorithm="sliding-log") for each in (real, rival)]
        return real.algorithm == "fixed-window" and any(
            [bool(readings.breach(each, own, own_only=True)) for each in as_logs] == [False, True]
            for own in readings.by_account(real, evidence).values()
        )

    def excludes(rival: Reading) -> bool:
        # The rival may have had more in use at the same refusal, so it sets its own upper bound.
        threshold = min(lowest, amount) - _STEP * amount, math.inf
        return lowest < math.inf and bool(readings.breach(rival._replace(threshold=threshold, is_rival=True), evidence))

    windows = amount_bounds(lambda per: excludes(real._replace(per=per)), real.per, DURATION_ERROR)
    others = (real._replace(algorithm=algorithm) for algorithm in MODELS if algorithm != real.algorithm)
    results = {
        "amount": measured(claims["amount"], amount_bounds(excludes_amount, amount, BUDGET_ERROR), BUDGET_ERROR),
        "per": measured(claims["per"], windows, DURATION_ERROR),
        "algorithm": settled(claims["algorithm"], None not in windows and all(map(excludes, others))),
    }
    if "scope" in claims:
        rivals = [rival for key, _, rival in _other_scopes(book.view, real) if key == "scope"]
        results["scope"] = settled(claims["scope"], rivals and all(map(excludes, rivals)))
    return results
