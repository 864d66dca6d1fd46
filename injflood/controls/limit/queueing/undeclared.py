"""Notice a queue that the plan does not declare, and give the plan's lines for it."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from injflood.checks.analysis import Analysis
from injflood.checks.findings import Finding
from injflood.checks.limiters import ADMITTED
from injflood.checks.quotas import Quotas
from injflood.checks.view import View, by_owner, plural
from injflood.controls.limit.advice import plan_lines
from injflood.controls.limit.queueing.length import Length
from injflood.controls.limit.queueing.settling import without_stalls
from injflood.controls.limit.queueing.waits import Waits
from injflood.controls.limit.rivals import Rivals
from injflood.history import ANSWERED, Record
from injflood.plan import Limit

CHECK = "limit.queue"
_FEWEST_WAITS = 3
_MOST_COMPARED = 50


def check_for_a_queue(analysis: Analysis) -> Iterator[Finding]:
    """Silent unless requests were served late, just as the slots came back, or were kept waiting."""
    return islice(chain(_served_late(analysis), _kept_waiting(analysis.view)), 1)


def _kept_waiting(view: View) -> Iterator[Finding]:
    """A wait longer than our timeout looks like a lost request, except that it always strikes the first too many."""
    timeouts, refusals = first_too_many(view)
    if seem_to_wait(len(timeouts), refusals):
        yield view.claim(CHECK, "a request over the limit is rejected").undecided(
            f"{len(timeouts)} times, the first request that was not served timed out",
            "the limiter may have a queue. If that is meant, set queue to its length. If not, raise target.timeout",
            timeouts,
        )


def seem_to_wait(timeouts: int, refusals: int) -> bool:
    return timeouts > max(1, refusals / 10)


def first_too_many(view: View) -> tuple[list[Record], int]:
    """Of the requests that followed an answer and were not served: those that timed out, and how many were refused."""
    timeouts, refusals = [], 0
    for calls in by_owner([call for call in view.calls if call.tag not in view.copies], "identity").values():
        for before, call, after in zip(calls, calls[1:], [*calls[2:], None], strict=False):
            if before.outcome != ANSWERED or view.effects(call.experiment).causes_errors:
                continue
            refusals += view.is_refused(call)
            had_room = after and after.outcome == ANSWERED and after.experiment == call.experiment
            if (
                call.code == "timeout"
                and not had_room
                and all(each.start > call.done for each in view.caused_by([call]))
            ):
                timeouts.append(call)
    return timeouts, refusals


def _served_late(analysis: Analysis) -> Iterator[Finding]:
    view, limits = analysis.view, analysis.view.plan.expect.limit
    for limit in sorted(limits, key=lambda each: each.capacity):
        if not _may_queue(analysis, limit):
            continue
        for changes in _candidates(analysis.quotas, limit):
            waits, rival = _with_queue(analysis, limit, changes)
            quotas = without_stalls(waits)
            if any(not breach.doubt for breach in quotas.breaches):
                continue
            length = Length(waits, quotas, rival)
            # Traffic from before the run could explain any delay, so only waits that need no such excuse count.
            excused = {quotas.decisions.records[index].id for breach in quotas.breaches for index in breach.unsure}
            waited = (each.record for quota in length.quotas for each in length.waiters(quota))
            waiters = [record for record in waited if record.id not in excused]
            served = [each for each in waiters if each.outcome == ANSWERED]
            if len(served) < _FEWEST_WAITS or 2 * len(waiters) < len(waits.held_until):
                continue
            places = length.soonest_refusal.waiting if length.soonest_refusal else "unbounded"
            yield view.claim(CHECK, f"a request over {limit} is rejected").fails(
                f"{plural(len(served), 'request')} waited for a slot, and were then served",
                f"the limiter has a queue. If that is meant, {plan_lines(limit, changes | {'queue': places})}",
                served,
                0,
            )
            return


def _with_queue(analysis: Analysis, limit: Limit, changes: dict[str, Any]) -> tuple[Waits, Limit]:
    rival = limit.model_copy(update=changes | {"queue": "unbounded"})
    limits = [rival if each is limit else each for each in analysis.view.plan.expect.limit]
    return Waits(analysis.decisions, limits), rival


def _may_queue(analysis: Analysis, limit: Limit) -> bool:
    """Whether some requests were slow, and none was rejected while nothing else was under way."""
    waits, _ = _with_queue(analysis, limit, {})
    slow = [op[3] for op in analysis.decisions.calls if op[2] == ADMITTED and op[3] in waits.held_until]
    if len(slow) < _FEWEST_WAITS or _were_stalls(waits, slow):
        return False
    refusal = Length(waits, analysis.quotas, limit).soonest_refusal
    return not refusal or refusal.waiting > 0


def _were_stalls(waits: Waits, slow: list[int]) -> bool:
    """A busy machine holds up the rejections too, where a limiter whose queue is full rejects at once."""
    view, records = waits.decisions.view, waits.decisions.records
    refusals = [call for call in view.calls if view.is_refused(call)]
    sent, stalled, waited = [each.sent for each in refusals], 0, 0
    for index in slow:
        start = records[index].sent
        length = waits.held_until[index] - start
        behind = refusals[bisect_left(sent, start) : bisect_left(sent, start + length / 2)][:_MOST_COMPARED]
        if length >= waits.firm_grace or any(each.done < start + length / 2 for each in behind):
            waited += 1
        elif behind:
            stalled += 1
    return stalled > waited


def _candidates(quotas: Quotas, limit: Limit) -> Iterator[dict[str, Any]]:
    yield {}
    # nginx without nodelay and Bottleneck's minTime let one request go at a time.
    yield {"algorithm": "token-bucket", "refill": "smooth", "burst": 1, "align": None}
    yield from (each | {"align": None} for each in Rivals(quotas, limit).other_algorithms())
