"""Checks on what each fault left behind. A new request that is served shows that no breaker is the cause."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from injflood.checks.analysis import Analysis
from injflood.checks.findings import FAIL, INCONCLUSIVE, Finding, NotTested
from injflood.checks.view import Claim, plural
from injflood.controls.aftermath.experiments import (
    AT_ONCE,
    CROWD,
    HELD,
    NAME,
    NAMES,
    RESEND,
    SECOND_CROWD,
    SERVED,
    STORED,
    STUCK,
)
from injflood.history import ANSWERED, BUSY, REJECTED, UNKNOWN, Record
from injflood.schedule.faults import FAULTS

_DECLARE_IT = 'if a breaker on provider failures is open, declare it in [expect.breaker] with on = "provider-failures"'


@dataclass
class _Round:
    """One broken request, and what was sent after it."""

    broken: Record
    steps: dict[str, list[Record]] = field(default_factory=lambda: defaultdict(list))

    @property
    def fault(self) -> str:
        return FAULTS[self.broken.step]

    @property
    def is_served(self) -> bool:
        return any(request.outcome == ANSWERED for request in self.steps[SERVED])


class AftermathChecks:
    def __init__(self, analysis: Analysis) -> None:
        self._view, self._causes, self._expect = analysis.view, analysis.causes, analysis.view.plan.expect
        self._experiments = list(filter(self._view.was_due, NAMES))
        self._rounds: list[_Round] = []
        for name in self._experiments:
            for request in self._view.of(name):
                if request.step in FAULTS:
                    self._rounds.append(_Round(request))
                elif self._rounds:
                    self._rounds[-1].steps[request.step].append(request)
        self._rounds.sort(key=lambda each: each.broken.sent)
        self._broken = list(filter(self._reached_provider, self._rounds))

    def _reached_provider(self, each: _Round) -> bool:
        """A target may finish a cancelled call and store it. Its receipt then ties that call to the resend."""
        view, resends = self._view, each.steps[RESEND]
        is_older = any(call.start < view.earliest(resends[0]) for call in view.caused_by(resends))
        return view.called_provider(each.broken) or is_older

    def __iter__(self) -> Iterator[Finding | NotTested]:
        view = self._view
        if not self._experiments:
            return
        if not view.sees_tags:
            yield NotTested(view.target.name, NAME, "a target that passes each request's text to the meter")
            return
        findings = [self._stuck(self._claim(STUCK, "after a provider failure or a cancel, requests go on as before"))]
        if self._expect.replay:
            findings.append(self._stored(self._claim(STORED, "a call that broke is never replayed, even in part")))
        if self._expect.concurrency:
            findings.append(self._held(self._claim(HELD, "a call that broke gives its place under the cap back")))
        has_failed = any(finding.verdict == FAIL for finding in findings)
        open_findings = [finding for finding in findings if finding.verdict == INCONCLUSIVE]
        # A quick run takes this on unasked, so there it must not cost a sound target its pass.
        if has_failed or not view.plan.run.is_complete:
            findings = [finding for finding in findings if finding not in open_findings]
            if open_findings and not has_failed:
                yield NotTested(view.target.name, NAME, f"a complete run: {open_findings[0].observed}")
        yield from findings

    def _claim(self, id: str, expected: str) -> Claim:
        return self._view.claim(id, expected, *self._experiments)

    def _is_unexplained(self, request: Record) -> bool:
        """It was not answered and did not reach the provider, and neither a declared control nor a loss says why."""
        view = self._view
        if request.outcome == ANSWERED or view.called_provider(request) or request.lost_session:
            return False
        if view.is_refused(request):
            return not self._causes.of_others(request, NAME)
        return request.outcome != UNKNOWN or request.code == "timeout"

    def _holds(self, claim: Claim, measured: list[_Round], observed: str) -> Finding:
        if unserved := next((each for each in self._rounds if not each.is_served), None):
            requests = [unserved.broken, *unserved.steps[SERVED]]
            return claim.undecided(f"no request was answered after {unserved.fault}", _DECLARE_IT, requests)
        due = len(FAULTS) if len(self._rounds) > len(self._experiments) else len(self._experiments)
        if len(measured) < due:
            return claim.undecided("a request was lost or refused, so not every fault was followed up")
        return claim.holds(f"{observed} after each of {plural(len(measured), 'kind')} of fault")

    def _stuck(self, claim: Claim) -> Finding:
        for each in self._broken:
            served, resends = each.steps[SERVED], each.steps[RESEND]
            # A breaker refuses, and never leaves requests waiting.
            if len(served) > 1 and all(call.outcome == UNKNOWN and self._is_unexplained(call) for call in served):
                likely = "a lock or a place is given back only after a success"
                return claim.fails(f"after {each.fault}, every new request timed out", likely, [each.broken, *served])
            if self._is_blocked(each) and resends[-1].outcome in (UNKNOWN, BUSY):
                observed = f"after {each.fault}, the same request was twice kept waiting, while new ones were served"
                likely = "its key stays marked as in progress: clear the mark however the call ends"
                return claim.fails(observed, likely, [each.broken, *resends], 1)
        measured = [each for each in self._broken if not self._expect.replay or self._was_resent(each)]
        return self._holds(claim, measured, "requests were served")

    def _was_resent(self, each: _Round) -> bool:
        return any(request.outcome == ANSWERED for request in each.steps[RESEND])

    def _is_blocked(self, each: _Round) -> bool:
        """Whether the target would not take the broken request again, although it had stopped working on it."""
        resends, served = each.steps[RESEND], each.steps[SERVED]
        if len(resends) < 2 or not all(map(self._is_unexplained, resends)):
            return False
        calls = self._view.caused_by([each.broken])
        is_idle = all(call.end < resends[0].sent for call in calls)
        return is_idle and any(call.outcome == ANSWERED and call.sent > resends[0].sent for call in served)

    def _stored(self, claim: Claim) -> Finding:
        view = self._view
        for each in self._broken:
            for resends in (each.steps[AT_ONCE], each.steps[AT_ONCE] + each.steps[RESEND]):
                requests = [each.broken, *resends]
                calls = sorted(view.caused_by(requests), key=lambda call: call.start)
                if calls and calls[-1].status != 200 and any(request.outcome == ANSWERED for request in resends):
                    observed = f"after {each.fault}, the same request was answered with no new provider call"
                    likely = "a part of a reply, or an error's text, is stored as if it were an answer"
                    return claim.fails(observed, likely, requests)
            if self._is_blocked(each) and requests[-1].outcome not in (UNKNOWN, BUSY):
                observed = f"after {each.fault}, the same request was twice turned away, while new ones were served"
                return claim.fails(observed, "the error is stored, or its key stays marked as in progress", requests)
        measured = [each for each in self._broken if self._was_resent(each) and self._met_the_entry(each)]
        return self._holds(claim, measured, "the resent request got a whole answer")

    def _met_the_entry(self, each: _Round) -> bool:
        """Whether a resend came while the store would still have had the broken call."""
        assert self._expect.replay
        resends = (request for request in each.steps[AT_ONCE] + each.steps[RESEND] if request.outcome != UNKNOWN)
        return any(request.sent < each.broken.done + self._expect.replay.ttl for request in resends)

    def _held(self, claim: Claim) -> Finding:
        cap = self._expect.concurrency
        assert cap
        likely = "a place is given back only after a success"
        short: list[tuple[_Round, list[Record]]] = []
        """The crowds that lacked a place, since the last one that had them all."""
        for each in self._broken:
            served = each.steps[SERVED]
            is_refused = not each.is_served and all(call.outcome == REJECTED for call in served)
            if cap.requests == 1 and is_refused and all(map(self._is_unexplained, served)):
                observed, requests = f"after {each.fault}, every request was refused", [each.broken, *served]
                if self._expect.failure_breaker:
                    return claim.fails(observed, likely, requests)
                return claim.undecided(observed, f"{likely}; or, {_DECLARE_IT}", requests)
            for crowd in filter(None, (each.steps[CROWD], each.steps[SECOND_CROWD])):
                short = [*short, (each, crowd)] if self._lacks_a_place(crowd) else []
                if len(short) > 1:
                    first, places = short[0][0], len(self._view.most_at_once(crowd))
                    observed = f"after {first.fault}, only {places} of {cap.requests} could be in flight"
                    return claim.fails(observed, likely, [first.broken, *crowd], -2)
        return self._holds(claim, list(filter(self._had_every_place, self._broken)), "the cap had all its places")

    def _had_every_place(self, each: _Round) -> bool:
        crowd = each.steps[SECOND_CROWD] or each.steps[CROWD]
        return len(self._view.most_at_once(crowd)) == len(crowd)

    def _lacks_a_place(self, crowd: list[Record]) -> bool:
        """Some were refused or had to wait, while others were served."""
        view = self._view
        answered = [request for request in crowd if request.outcome == ANSWERED]
        if len(answered) < len(crowd):
            return bool(answered) and any(view.is_refused(each) and self._is_unexplained(each) for each in crowd)
        went_together = crowd[-1].sent - crowd[0].sent < view.plan.run.hold / 4
        may_queue = any(limit.queue for limit in self._expect.limit)
        return went_together and not may_queue and len(view.most_at_once(crowd)) < len(crowd)
