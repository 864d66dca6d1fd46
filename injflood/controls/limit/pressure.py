"""Whether a run that broke no limit pressed hard enough for a check to pass."""

from dataclasses import replace
from itertools import groupby

from injflood.checks.findings import Finding
from injflood.checks.protocol import faulty_requests
from injflood.checks.quotas import BREACH_CHECKS, Quotas
from injflood.checks.view import Claim, View
from injflood.controls.flood import FLOOD, SECOND_LOOK
from injflood.controls.limit.aspects import Aspect
from injflood.controls.limit.experiments import RACE, WINDOW_EDGE
from injflood.history import ANSWERED, ERROR, REJECTED, Record
from injflood.plan import Limit


def why_no_pressure(view: View) -> str:
    if any(call.outcome == ERROR for call in faulty_requests(view)):
        return "some replies were errors that [refusal] does not match; see the notes"
    if any(limit.queue for limit in view.plan.expect.limit):
        return "too few waits in the queue stood out from the time that other replies took, or replies were lost"
    if not any(view.is_refused(call) for call in view.calls):
        if any(call.code == "timeout" or call.done - call.sent > view.plan.provider.latency + 1 for call in view.calls):
            return 'nothing was rejected, but some requests took long. If they wait for a slot, set queue = "unbounded"'
        return "nothing was rejected: raise flood.total or flood.rate"
    return "too many rejections may have had another cause, or too many replies were lost or slow"


def judge_unbroken(view: View, quotas: Quotas, aspect: Aspect, claim: Claim, limit: Limit) -> Finding:
    experiments = (aspect.experiment, SECOND_LOOK) if aspect.id == "replay.no-slot" else (aspect.experiment,)
    judged = [
        name
        for name in experiments
        if view.of(name) and not any(name in (b.experiment, *b.spoils) for b in quotas.breaches)
    ]
    if not judged and view.of(aspect.experiment):
        doubt = next((breach.doubt for breach in quotas.breaches if breach.doubt), "")
        why, blocked_by = (doubt, ()) if doubt else ("another failing check gives the cause", BREACH_CHECKS)
        return claim.undecided("its requests do not fit the declared limit", why, blocked_by=blocked_by)
    calls = view.of(aspect.experiment, *aspect.steps)
    refused = [call for call in calls if view.is_refused(call) or quotas.by_the_limit_alone(call)]  # or it waited
    # Behind a bucket's queue each request has a connection of its own, so a single wait shows as much.
    is_short_of_a_quota = len(calls) - len(refused) < limit.capacity or bool(limit.queue and limit.policy.is_smooth)
    if aspect.id == "replay.no-slot":
        shown = quotas.rules_out(replace(quotas.reading, replays_are_admissions=True), *judged)
        if shown and view.provider_count(FLOOD) is None:
            return claim.undecided("there is no count of provider calls", view.no_provider_counts(FLOOD))
    elif aspect.id == "limit.survives-reconnect":
        if refused and not view.has_new_link(refused[-1]):
            return claim.undecided("the host kept its connection or session", "make the trigger connect anew")
        # Only a complete run can ask again where the flood may have used up a second limit too.
        is_limited = any(map(quotas.by_the_limit_alone, refused)) or (
            not view.plan.run.is_complete and any(map(quotas.by_some_limit, refused))
        )
        is_spent = is_limited and is_short_of_a_quota
        # Another limit's rejections say nothing about this one.
        rival = replace(quotas.reading, reconnect_refills=True, only=limit if view.plan.run.is_complete else None)
        shown = is_spent or _set_up_refused(view, aspect) or quotas.rules_out(rival, *judged)
    elif aspect.id == "limit.shared":
        # A whole quota on another replica may pass for a window's edge.
        shown = bool(refused or _set_up_refused(view, aspect)) and (
            is_short_of_a_quota
            or len(view.target.urls) == 1
            or quotas.rules_out(replace(quotas.reading, split_by="replica"), *judged)
        )
    elif aspect.id == "limit.atomic" and view.plan.run.is_complete and not limit.queue:
        shown = _crowd_met_the_limit(view, quotas, calls, refused)
    elif aspect.rival:
        shown = quotas.rules_out(aspect.rival, *judged) or _shown_directly(view, quotas, aspect, limit)
    else:
        shown = bool(refused or _set_up_refused(view, aspect)) and _recovered(view.of(aspect.experiment), aspect, limit)
    if not shown:
        return claim.undecided("a broken target could have given the same replies", why_no_pressure(view))
    return claim.holds(aspect.holds)


def _crowd_met_the_limit(view: View, quotas: Quotas, crowd: list[Record], refused: list[Record]) -> bool:
    """The last free slot went to the crowd, and neither a half-open breaker nor another limit held the rest back."""
    expect = view.plan.expect
    if not refused or not any(call.outcome == ANSWERED for call in crowd):
        return False
    probes = max((each.probes or 1 for each in expect.breakers), default=0)
    was_closed = sum(call.outcome == ANSWERED for call in view.of(RACE)) > probes
    return (was_closed and len(expect.limit) == 1) or any(map(quotas.by_the_limit_alone, refused))


def _shown_directly(view: View, quotas: Quotas, aspect: Aspect, limit: Limit) -> bool:
    """Counting does not always rule a fixed window out, where a short argument does."""
    if not all(map(quotas.by_the_limit_alone, filter(view.is_refused, view.of(aspect.experiment)))):
        return False
    return _slid(view, limit) if aspect.id == "limit.window" else _served_between_rejections(view, aspect, limit)


def _slid(view: View, limit: Limit) -> bool:
    """A fixed window that admits again after it was full has begun anew, so it cannot be full again so soon."""
    before, after = view.of(WINDOW_EDGE, "anchor", "before"), view.of(WINDOW_EDGE, "after")
    admitted = [call for call in after if call.outcome == ANSWERED]
    return (
        all(call.outcome == ANSWERED or view.is_refused(call) for call in before + after)
        and sum(call.outcome == ANSWERED for call in before) == limit.capacity < len(before)
        and 0 < len(admitted) < limit.capacity
        and any(view.is_refused(call) and view.precedes(admitted[0], call) for call in after)
    )


def _served_between_rejections(view: View, aspect: Aspect, limit: Limit) -> bool:
    """One shared fixed window would have had to end after the first rejection and fill up again before the second."""
    if limit.behaviour != "fixed-window" or (limit.is_shared and aspect.id == "limit.neighbour"):
        return False
    steps = [list(calls) for _, calls in groupby(view.of(aspect.experiment), lambda call: call.step)]
    return any(
        between[0].step == aspect.experiment
        and all(call.outcome == ANSWERED for call in between)
        and len(between) < limit.capacity
        and all(map(view.is_refused, [before[-1], *after]))
        for before, between, after in zip(steps, steps[1:], steps[2:], strict=False)
    )


def _set_up_refused(view: View, aspect: Aspect) -> bool:
    """A limiter that charges for set-up requests refuses the new session itself."""
    return any(setup.experiment == aspect.experiment and setup.outcome == REJECTED for setup in view.setups)


def _recovered(calls: list[Record], aspect: Aspect, limit: Limit) -> bool:
    return aspect.id != "limit.recovers" or sum(call.outcome == ANSWERED for call in calls) > limit.capacity
