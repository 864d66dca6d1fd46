"""Checks on what comes with a refusal: no provider call, a true retry hint, and the declared way to fail."""

from collections.abc import Iterator
from itertools import islice

from injflood.checks import limiters
from injflood.checks.analysis import Analysis
from injflood.checks.attribution import BREAKER, LIMIT, Attribution
from injflood.checks.decisions import Op
from injflood.checks.findings import FAIL, PASS, Finding, NotTested
from injflood.checks.quotas import as_maybe
from injflood.checks.view import OPEN_ENDED, View, plural
from injflood.controls.flood import FLOOD
from injflood.controls.limit.experiments import OUTAGE, RETRY_HINT, name_for
from injflood.history import ANSWERED, ERROR, REFUSED, REJECTED, Record
from injflood.plan import Limit, format_duration

HINT_ROUNDING = 3.0
"""A moment since 1970 is rounded up to a second, and read against a Date that is rounded down and may be cached."""
_ROUNDING = 1e-6
_HINT_PRECISION = 0.05
"""A hint with one decimal may be short by this much."""
_MOST_MODELLED = 8
_TOO_SHORT = "the hint is too short, or rounded down"


def check_rejections(analysis: Analysis) -> Iterator[Finding | NotTested]:
    view = analysis.view
    if not (view.sees_tags or view.counter or view.meter.doubt) and view.provider_count(FLOOD) is None:
        yield NotTested(view.target.name, "limit.before-provider", f"provider counts; {view.no_provider_counts(FLOOD)}")
    yield from before_provider(view)
    if hinted := [each for each in view.plan.expect.limit if view.was_due(name_for(RETRY_HINT, view.plan, each))]:
        yield min(
            (_retry_hint(analysis, each) for each in hinted), key=lambda f: (f.verdict == PASS, f.verdict != FAIL)
        )
    if view.was_due(OUTAGE):
        yield _outage(view, analysis.causes)


def before_provider(view: View) -> Iterator[Finding]:
    """Silent without provider counts; the report then lists it as not tested."""
    claim = view.claim("limit.before-provider", "a refused request causes no provider call").resting_on_meter()
    refused = [call for call in view.calls if call.outcome in REFUSED]
    likely = "the provider is called before the limiter has decided"
    if view.sees_tags:
        # A call that the provider itself refused may rightly come back as a rejection.
        reached = filter(view.called_provider, refused)
        if paid := [r for r in reached if not any(call.failed for call in view.provider_calls[r.id])]:
            likely += view.meter.hint_about(paid)
            yield claim.fails(f"{plural(len(paid), 'refused request')} reached the provider", likely, paid[:5], -1)
        elif refused:
            yield claim.holds(f"none of {plural(len(refused), 'refused request')} reached the provider")
        return
    counted = [name for name in view.counter if view.provider_count(name) is not None and view.is_whole(name)]
    judged = [name for name in counted if any(call.outcome in REFUSED for call in view.of(name))]
    retries = view.plan.expect.retries
    allowed = view.call_pattern.most * (retries.attempts if retries else 1)
    for name in judged:
        served = sum(call.outcome not in REFUSED for call in view.of(name))
        if (calls := view.provider_count(name) or 0) > served * allowed:
            observed = f"{plural(calls, 'provider call')} for {served} requests that were not refused ({name})"
            yield claim.fails(observed, likely, [call for call in view.of(name) if call.outcome in REFUSED][:5], 0)
            return
    if judged:
        yield claim.holds("the counter never moved by more than the requests that were served")
    elif refused and (view.counter or view.meter.doubt):
        yield claim.undecided("there is no count of provider calls", view.no_provider_counts(refused[0].experiment))


def _retry_hint(analysis: Analysis, limit: Limit) -> Finding:
    view, quotas = analysis.view, analysis.quotas
    name = name_for(RETRY_HINT, view.plan, limit)
    claim = view.claim("limit.retry-hint", "a request sent when the retry hint says is admitted", name)
    records, doubtful = analysis.decisions.records, quotas.maybe_not_by(limit)
    own = [op[3] for op in quotas.ops_of(limit) if op[2] == limiters.REJECTED and op[3] not in doubtful]
    rejected = [record for index in own if (record := records[index]).outcome == REJECTED]
    asked = [call for call in view.of(name, "ask") if call.outcome == REJECTED][-1:]
    if not asked or not any(records[op[3]] is asked[0] and op[2] == limiters.REJECTED for op in quotas.ops_of(limit)):
        return claim.undecided("the limiter gave no rejection to take a hint from")
    if (hint := asked[0].retry_after) is None:
        likely = "it has no Retry-After or rate-limit Reset header, and no retry_after in its body"
        return claim.fails("the rejection had no retry hint", likely, asked)
    # Only a rejection that no other limit explains is held to this one's window.
    longest = limiters.memory(limit.policy, len(own)) + 2 * view.plan.expect.tick
    overlong = (each for each in rejected if (each.retry_after or 0) > longest + HINT_ROUNDING)
    if too_long := list(islice((each for each in overlong if not _may_be_of_another_limit(view, limit, each)), 1)):
        whole = format_duration(limit.memory)
        observed = f"the hint was {too_long[0].retry_after:g} s, though the quota is whole again after {whole}"
        return claim.fails(observed, "the hint is in milliseconds", too_long, 1)
    if too_short := _too_short_for_the_model(analysis, limit, set(own)):
        observed = f"the hint was {too_short.retry_after:.3g} s, but no slot can have come back by then"
        return claim.fails(observed, _TOO_SHORT, [too_short], 3)
    obeyed = view.of(name, "obey")
    if obeyed and obeyed[0].outcome == ANSWERED and hint <= longest + HINT_ROUNDING:
        if view.plan.run.is_complete and _is_too_short_to_tell(view, limit, asked[0], obeyed[0], hint):
            return claim.undecided(f"the hinted {hint:.3g} s was shorter than the delays on the way")
        return claim.holds(f"it was admitted after the hinted {hint:.3g} s", asked + obeyed)
    due = asked[0]._replace(done=asked[0].done + hint + view.plan.expect.tick - _ROUNDING)
    in_time = obeyed and view.precedes(due, obeyed[0])
    is_own = obeyed and obeyed[0] in rejected and not _may_be_of_another_limit(view, limit, obeyed[0])
    if in_time and is_own and not _others_came_between(view, limit, asked[0], obeyed[0]):
        observed = f"it was rejected again after the hinted {hint:.3g} s"
        return claim.fails(observed, _TOO_SHORT, asked + obeyed, 3)
    return claim.undecided("the request that obeyed the hint was neither admitted nor surely rejected by the limiter")


def _too_short_for_the_model(analysis: Analysis, limit: Limit, own: set[int]) -> Record | None:
    """Delays on the way can make up for the one hint that the run obeys. Of many, the shortest shows the fault."""
    view, quotas, records = analysis.view, analysis.quotas, analysis.decisions.records
    if any(not breach.doubt for breach in quotas.breaches):
        return None
    stretches = (each for each in quotas.stretches if each.limit is limit and each.surely_new)
    for stretch in islice(stretches, _MOST_MODELLED):
        rejections = (records[op[3]] for op in stretch.ops if op[3] in own and op[2] == limiters.REJECTED)
        hints = [(view.latest(each), each.retry_after, each) for each in rejections if each.retry_after is not None]
        if hints:
            end, hint, rejection = min(hints, key=lambda each: each[0] + each[1])
            if must_stay_full(limit, stretch.ops, end, hint + _HINT_PRECISION, view.plan.expect.tick):
                return rejection
    return None


def must_stay_full(limit: Limit, ops: list[Op], moment: float, wait: float, tick: float) -> bool:
    """Whether the declared limiter could not have admitted a request after the wait, had no other been sent."""
    before = [op for op in ops if op[0] + tick <= moment]
    known = as_maybe(before, {op[3] for op in before if op[1] - tick > moment})
    retry = (moment + wait + tick, moment + wait + 2 * tick, limiters.ADMITTED, -1)
    return bool(limiters.check(limit.policy, [*known, retry]) and not limiters.check(limit.policy, known))


def _is_too_short_to_tell(view: View, limit: Limit, asked: Record, obeyed: Record, hint: float) -> bool:
    """A hint of half the true wait would have done as well, and another try may get a longer one."""
    calls = view.provider_calls.get(obeyed.id)
    delays = (calls[0].start if calls else obeyed.done) - asked.sent - hint
    return not hint or hint < delays < limit.policy.time_to_a_slot / 3


def _may_be_of_another_limit(view: View, limit: Limit, rejection: Record) -> bool:
    """A target may hint at the longest wait of all its limits, and this very request may have filled another."""
    for other in view.plan.expect.limit:
        if other is limit or (rejection.retry_after or 0) > 2 * other.memory:
            continue
        if rejection.sent < other.memory and not view.plan.is_new("" if other.is_shared else rejection.identity):
            return True
        counted = view.calls if other.counts == "calls" else view.calls + view.setups
        recent = (
            each for each in counted if rejection.sent - other.memory <= each.done and each.sent <= rejection.done
        )
        if sum(other.is_shared or call.identity == rejection.identity for call in recent) >= other.capacity:
            return True
    return False


def _others_came_between(view: View, limit: Limit, asked: Record, obeyed: Record) -> bool:
    """Another request may have taken the slot that the hint promised."""
    return any(
        (limit.is_shared or call.identity == asked.identity)
        and view.span(call)[1] > asked.done
        and call.sent < obeyed.done
        for call in view.calls
        if call is not asked and call is not obeyed and (call.sent > asked.sent or call.outcome in OPEN_ENDED)
    )


def _outage(view: View, causes: Attribution) -> Finding:
    closed = next(filter(None, (limit.on_store_outage for limit in view.plan.expect.limit))) == "closed"
    expected = f"{'no' if closed else 'every'} request is served while the store is down"
    claim = view.claim("limit.store-outage", expected, OUTAGE)
    during = [call for call in view.of(OUTAGE, "during") if not call.lost_session]
    served = [call for call in during if call.outcome == ANSWERED or view.called_provider(call)]
    refused = [call for call in during if call.outcome in (*REFUSED, ERROR) or view.is_refused(call)]
    if not closed:  # the cap may still refuse
        excused = [call for call in refused if view.is_refused(call) and causes.of_others(call, LIMIT, BREAKER)]
        during, refused = ([call for call in calls if call not in excused] for calls in (during, refused))
    if not during or not any(call.outcome == ANSWERED for call in view.of(OUTAGE, "before")):
        return claim.undecided("the target was not serving before the outage, or the outage did not begin")
    if wrong := served if closed else refused:
        observed = f"{len(wrong)} of {len(during)} were {'served' if closed else 'refused'}"
        return claim.fails(
            observed, f"the limiter fails {'open' if closed else 'closed'}, or the hook stopped nothing", wrong, 3
        )
    if len(served) + len(refused) < len(during):
        return claim.undecided("some requests got no reply during the outage", "raise target.timeout")
    return claim.holds(f"all {len(during)} were {'refused' if closed else 'served'}")
