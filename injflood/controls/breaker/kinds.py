"""How each kind of breaker reads a request: the one that provider failures open, and the one that rejections open."""

import math
from functools import cached_property

from injflood.checks.attribution import BREAKER, LIMIT, Attribution, Chance
from injflood.checks.view import OPEN_ENDED, View
from injflood.controls.breaker.evidence import BreakerEvidence
from injflood.controls.breaker.facts import Fact
from injflood.controls.breaker.names import PROBE_STEPS
from injflood.history import ANSWERED, BREAKER_OPEN, BUSY, ERROR, REJECTED, SILENT, Record
from injflood.plan import Breaker

_SERVER_ERROR = 500
"""Every breaker takes this status for a failure. They differ on a 429, a timeout and a cancel."""


class FailureEvidence(BreakerEvidence):
    """Only its own experiments can show a fault. The meter tells whether a request got past it."""

    def made(self, record: Record) -> bool:
        view = self.view
        if view.called_provider(record) or record.lost_session or self._may_be_the_others(record):
            return False
        if record.outcome == BREAKER_OPEN:
            return True
        if not (record.id and view.sees_tags):
            return False
        if record.outcome == ERROR:  # An open breaker often looks like any other error.
            return True
        return (
            view.is_refused(record)
            and self.fits_form(record)
            and not self._causes.of_others(record, BREAKER)
            and self._limiter_has_room(record)
        )

    def fits_form(self, refusal: Record) -> bool:
        # Where a plan has both kinds, the breaker's code may be the other one's alone.
        is_told_apart = self.view.plan.refusal.tells_breaker_apart and not self.view.plan.expect.breaker
        return refusal.outcome != REJECTED or not (is_told_apart and self._saw_its_form)

    def _fact(self, record: Record) -> Fact:
        view = self.view
        fact = Fact(record, view.earliest(record), view.latest(record))
        is_own = record.experiment in self.experiments
        if calls := view.provider_calls.get(record.id):
            is_answered, failed = record.outcome == ANSWERED, sum(call.failed for call in calls)
            if record.outcome in OPEN_ENDED:
                fact.latest = max(fact.latest, calls[-1].end) + view.plan.run.margin
            fact.runs_until, fact.found_closed, fact.attempts = fact.latest, is_own, max(failed, 1)
            fact.may_count = bool(failed) or not is_answered
            fact.surely_counts = calls[-1].status == _SERVER_ERROR and record.outcome not in (ANSWERED, *OPEN_ENDED)
            fact.may_succeed, fact.surely_succeeds = not fact.surely_counts, not fact.may_count
            fact.passed_by, fact.failed_at = calls[0].start, calls[0].end if fact.surely_counts else -math.inf
        elif record.outcome == ANSWERED:
            fact.is_replay = bool(record.id)
        elif is_own or (record.outcome == BREAKER_OPEN and self._has_no_other_cause(record)):
            fact.found_open = self.made(record) and not self.may_be_open_from_before(record)
        return fact

    def _may_be_the_others(self, record: Record) -> bool:
        other = self._other
        if not (other and self.view.is_refused(record) and other.fits_form(record)):
            return False
        return other.may_be_open(record, other.owner(record)) and not self._followed_an_answer(record, other)

    def _followed_an_answer(self, refusal: Record, other: BreakerEvidence) -> bool:
        """Whether the provider has answered a request since the last rejection, which closed the other breaker."""
        counted = other.counted_before(refusal)
        since = max((each.done for each in counted), default=-math.inf)
        own = (call for call in self.view.paid_calls if other.owner(call) == other.owner(refusal))
        return any(since < call.sent and call.done <= refusal.sent and call.outcome == ANSWERED for call in own)

    @cached_property
    def _other(self) -> BreakerEvidence | None:
        """The breaker that rejections open, read as if it stood alone."""
        declared = self.view.plan.expect.breaker
        return RejectionEvidence(self.view, self._causes, declared, None) if declared else None

    def _has_no_other_cause(self, refusal: Record) -> bool:
        return not self.view.plan.expect.breaker and refusal.done < self._first_failure

    @cached_property
    def _first_failure(self) -> float:
        return min((call.start for call in self.view.meter.calls if call.status != 200), default=math.inf)


class RejectionEvidence(BreakerEvidence):
    def __init__(self, view: View, causes: Attribution, declared: Breaker, other: FailureEvidence | None) -> None:
        super().__init__(view, causes, declared)
        self._other = other
        self._copies = {copy.id for group in view.duplicates for copy in group[1:]}
        self._has_a_form = view.plan.refusal.tells_breaker_apart

    def made(self, record: Record) -> bool:
        if not self.view.is_refused(record) or not self.fits_form(record) or self._may_be_the_others(record):
            return False
        if record.outcome == BREAKER_OPEN:
            return True
        return self._causes.of_others(record, BREAKER, LIMIT) < Chance.REAL and (
            self._causes.chance(LIMIT, record) < Chance.REAL and self._limiter_has_room(record)
        )

    def fits_form(self, refusal: Record) -> bool:
        if not self._has_a_form or refusal.outcome in (SILENT, BREAKER_OPEN):
            return True
        # A bare HTTP status has no code that breaker_codes could match.
        forms = self.view.plan.refusal
        by_code_alone = not (forms.breaker_statuses or forms.breaker_messages)
        return by_code_alone and refusal.code.startswith("http-") and not self._saw_its_form

    def _may_be_the_others(self, refusal: Record) -> bool:
        return bool(self._other and (refusal.experiment in self._other.experiments or self._other.chance(refusal)))

    def _is_probe(self, record: Record) -> bool:
        """Elsewhere, a refusal that nothing explains is put down to the limit."""
        return record.step in PROBE_STEPS and record.experiment in self.experiments

    def _may_have_taken_a_slot(self, refusal: Record) -> bool:
        return self._is_probe(refusal)

    def _fact(self, record: Record) -> Fact:
        view = self.view
        fact = Fact(record, view.earliest(record), view.latest(record))
        # The store may stand ahead of the breaker, so a duplicate shows nothing.
        is_decided = bool(record.id) and record.id not in self._copies and record.id not in view.replayed_from
        if not view.is_refused(record):
            self._read_other_reply(fact, is_decided)
        elif (record.outcome == BREAKER_OPEN or self._is_probe(record)) and self.made(record):
            fact.found_open = not self.may_be_open_from_before(record)
        elif record.outcome != BREAKER_OPEN:
            self._read_rejection(fact, is_decided)
        return fact

    def _read_rejection(self, fact: Fact, is_decided: bool) -> None:
        view, record = self.view, fact.record
        fact.may_count = True
        if view.effects(record.experiment).causes_errors:  # A provider's error may be passed on as a rejection.
            fact.may_succeed = view.called_provider(record)
        elif is_decided and not self._causes.of_others(record, LIMIT, BREAKER) and not self._may_be_the_others(record):
            if self.fits_form(record):
                fact.surely_counts = self._causes.chance(LIMIT, record) == Chance.REAL
            else:
                fact.surely_counts = fact.found_closed = True

    def _read_other_reply(self, fact: Fact, is_decided: bool) -> None:
        view, record = self.view, fact.record
        calls = view.provider_calls.get(record.id)
        is_answered = record.outcome == ANSWERED
        if not record.id or record.outcome == BUSY:
            return
        if is_answered and not (is_decided or calls):
            fact.is_replay = True
            return
        if record.outcome in OPEN_ENDED and not calls:
            fact.latest += view.target.timeout
        fact.runs_until = max(fact.latest, calls[-1].end) if calls else fact.latest
        if calls:  # It had been let through by the time of its first provider call.
            fact.latest = max(fact.earliest, min(fact.latest, calls[0].start))
        fact.may_succeed = True
        fact.found_closed = is_decided and (is_answered or (bool(calls) and record.outcome not in OPEN_ENDED))
        fact.surely_succeeds = is_decided and is_answered
        # A rejection in a form that the plan does not know is an error, and a lost reply may have been one.
        fact.may_count = not (is_answered or calls)
