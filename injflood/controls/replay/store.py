"""Checks on what the decision store takes for a duplicate, what it keeps, and for how long."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from injflood.checks.analysis import Analysis
from injflood.checks.attribution import LIMIT, Chance
from injflood.checks.findings import Finding
from injflood.checks.view import Claim, plural
from injflood.controls.replay.duplicates import DUPLICATE_CHECKS, Resends, with_originals
from injflood.controls.replay.experiments import (
    DIFFERENT_REQUEST,
    PROVIDER_ERROR,
    REPLAY_RECONNECT,
    SAME_REQUEST,
    STAMPEDE,
    STORED_REJECTION,
    TENANTS,
    TTL,
    TTL_GLANCE,
    WHOLE_SECOND,
)
from injflood.history import ANSWERED, UNKNOWN, Record
from injflood.plan import Replay, format_duration

_TOO_SHORT = ("a duplicate within the lifetime", "the lifetime is shorter than declared")


class StoreChecks:
    def __init__(self, analysis: Analysis, replay: Replay, resends: dict[str, Resends]) -> None:
        self._view, self._causes, self._replay, self._resends = analysis.view, analysis.causes, replay, resends

    def __iter__(self) -> Iterator[Finding]:
        ttl, shared = format_duration(self._replay.ttl), self._replay.scope == "global"
        usual = plural(self._view.call_pattern.most, "provider call")
        kept = "is replayed" if self._replay.rejections else "is decided anew"
        for experiment, id, expected, check in (
            (SAME_REQUEST, "same-request", "the id, _meta and key order do not make a request new", self._same),
            (DIFFERENT_REQUEST, "different-request", "a request that differs in one field is new", self._different),
            (
                TENANTS,
                "tenants",
                f"one identity's answer is {'' if shared else 'never '}replayed to another",
                self._tenants,
            ),
            (STAMPEDE, "stampede", f"duplicates released together cause {usual}", self._stampede),
            (PROVIDER_ERROR, "errors", "a provider's error is not stored", self._errors),
            (TTL, "ttl", f"an answer is replayed for {ttl}, and no longer", self._ttl),
            (
                REPLAY_RECONNECT,
                "survives-reconnect",
                "an answer is replayed on a new connection and session",
                self._reconnect,
            ),
            (STORED_REJECTION, "rejections", f"the duplicate of a rejected request {kept}", self._rejections),
        ):
            glance = self._resends[TTL_GLANCE]
            if experiment == TTL and not self._view.was_due(TTL) and (glance.missed or glance.refused):
                lost = self._lost(self._view.claim("replay.ttl", expected), TTL_GLANCE, *_TOO_SHORT)
                yield from [lost] if lost else []
            elif self._view.was_due(experiment):
                claim = self._view.claim(f"replay.{id}", expected, experiment)
                if self._view.provider_calls or experiment == STORED_REJECTION:
                    yield check(claim)
                else:
                    yield claim.undecided(
                        "there is no count of provider calls", self._view.no_provider_counts(experiment)
                    )

    def _lost(self, claim: Claim, experiment: str, what: str, likely: str) -> Finding | None:
        """The finding if a duplicate in this experiment was not replayed."""
        plain, resends = self._resends[""], self._resends[experiment]
        lost = resends.missed | resends.refused
        if not lost:
            return None
        if (plain.missed and not plain.replayed) or (plain.refused and not plain.missed and not resends.missed):
            return _nothing_is_replayed(claim)
        # A short lifetime also explains a miss in the other experiments, so it is listed before them.
        steps = ", ".join(dict.fromkeys(copy.step for copy in lost))
        return claim.fails(
            f"{what} was not replayed ({steps})",
            likely,
            with_originals(lost),
            -2 if experiment in (TTL, TTL_GLANCE) else 1,
        )

    def _replayed(self, experiment: str) -> list[Record]:
        return list(self._resends[experiment].replayed)

    def _same(self, claim: Claim) -> Finding:
        if lost := self._lost(claim, SAME_REQUEST, "the same request", "the key is made from the raw bytes or _meta"):
            return lost
        if len(self._replayed(SAME_REQUEST)) < max(1, len(self._view.of(SAME_REQUEST)) - 1):
            return claim.undecided("not every spelling was answered within the lifetime")
        return claim.holds("every spelling was replayed")

    def _served_from_store(self, calls: list[Record]) -> list[Record]:
        view = self._view
        return [
            call
            for call in calls
            if call.id in view.replayed_from
            or (call.outcome == ANSWERED and view.sees_tags and not call.receipt and not view.called_provider(call))
        ]

    def _was_decided(self, call: Record) -> bool:
        """Whether it got past the store: to the provider, or to a limiter that was full."""
        view = self._view
        is_limited = view.is_refused(call) and self._causes.chance(LIMIT, call) == Chance.REAL
        return view.called_provider(call) or (is_limited and not self._causes.came_before_store(call))

    def _different(self, claim: Claim) -> Finding:
        calls = self._view.of(DIFFERENT_REQUEST)
        if confused := self._served_from_store(calls[1:]):
            fields = ", ".join(call.step for call in confused)
            return claim.fails(
                f"another request's answer was replayed ({fields})", "the key leaves a field out", calls, 1
            )
        if len(calls) < 2 or not (self._view.called_provider(calls[0]) and all(map(self._was_decided, calls))):
            return claim.undecided("not every variation reached the provider", evidence=calls)
        return claim.holds(f"each reached the provider: {', '.join(call.step for call in calls[1:])}")

    def _tenants(self, claim: Claim) -> Finding:
        calls = self._view.of(TENANTS)
        if self._replay.scope == "global":
            lost = self._lost(claim, TENANTS, "the neighbour's duplicate", "each identity has a store of its own")
            return lost or (
                claim.holds("the neighbour got the same answer")
                if self._replayed(TENANTS)
                else claim.undecided("it got no answer")
            )
        if self._served_from_store(calls[1:]):
            likely = 'the key leaves the identity out. If that is meant, set expect.replay.scope = "global"'
            return claim.fails("the neighbour got the first identity's answer", likely, calls, 1)
        if len(calls) < 2 or calls[0].outcome != ANSWERED or not all(map(self._was_decided, calls)):
            return claim.undecided("the two requests were not both answered", evidence=calls)
        return claim.holds("each identity's request was decided on its own")

    def _stampede(self, claim: Claim) -> Finding:
        view, herd = self._view, self._view.of(STAMPEDE)
        claim.resting_on_meter()
        calls = sorted(
            (c for r in herd for c in view.provider_calls.get(r.id, ()) if c.status == 200), key=lambda c: c.start
        )
        expiry = view.earliest(herd[0]) + self._replay.ttl if herd else 0.0
        overlap = any(later.start < min(earlier.end, expiry) for earlier, later in pairwise(calls))
        # Without an earlier answer to learn from, calls in a row that end in one receipt are one request's work.
        receipts, pattern = {r.receipt for r in herd if r.receipt}, view.call_pattern
        is_one_chain = not pattern.is_learned and len(receipts) == 1 and not overlap and len(calls) < len(herd)
        worked_twice = len(receipts) > 1 or (len(calls) > pattern.most and not is_one_chain)
        if worked_twice and overlap:
            if self._resends[""].missed and not self._resends[""].replayed:
                return _nothing_is_replayed(claim)
            likely = "the store is filled only when the first answer arrives, and duplicates do not wait for it"
            return claim.fails(f"{len(herd)} duplicates caused {len(calls)} provider calls", likely, herd)
        # Only those that were waiting well before the provider answered put the store to the test.
        waiting = [r for r in herd if calls and r.sent < (calls[0].start + calls[0].end) / 2 and r.outcome != UNKNOWN]
        if worked_twice:
            return claim.undecided(f"{len(herd)} duplicates caused {len(calls)} provider calls, one after another")
        if len(waiting) < 2:
            return claim.undecided("the duplicates did not overlap at the provider", "raise run.hold")
        limited = [r for r in waiting if view.is_refused(r) and self._causes.chance(LIMIT, r) == Chance.REAL]
        if len(waiting) - len(limited) < 2:
            return claim.undecided("the limit may have kept the duplicates from the provider", evidence=herd)
        return claim.holds(f"{len(herd)} duplicates caused {plural(len(calls), 'provider call')}")

    def _errors(self, claim: Claim) -> Finding:
        view, calls = self._view, self._view.of(PROVIDER_ERROR, "failing", "resend")
        failed = len(calls) == 2 and any(call.failed for call in view.provider_calls.get(calls[0].id, ()))
        if not failed or calls[0].outcome == UNKNOWN:
            return claim.undecided("the first request did not end with a provider error", evidence=calls)
        first, resend = calls
        if view.called_provider(resend):
            return claim.holds("the resent request reached the provider")
        if self._was_decided(resend) and not view.is_refused(first):
            return claim.holds("the resent request went on to the limiter")
        if (resend.outcome, resend.code, resend.answer) != (first.outcome, first.code, first.answer):
            return claim.undecided("the resent request was refused for another reason", evidence=calls)
        if view.is_refused(resend) and self._causes.of_others(resend):
            return claim.undecided("the limiter may have refused the resent request", evidence=calls)
        if any(each.code == resend.code or each.outcome == UNKNOWN for each in view.of(PROVIDER_ERROR, "another")):
            return claim.undecided("a new request was not served either", "a breaker may have been open", calls)
        return claim.fails(
            "the resent request got the error again, with no provider call", "errors are stored like answers", calls
        )

    def _ttl(self, claim: Claim) -> Finding:
        view = self._view
        if lost := self._lost(claim, TTL, *_TOO_SHORT):
            return lost
        original, late = view.of(TTL, "to-expire"), view.of(TTL, "late")
        if not (original and late and original[0].outcome == ANSWERED):
            return claim.undecided("the request to be stored got no answer")
        age = view.earliest(late[0]) - view.latest(original[0])
        if age > self._replay.ttl + WHOLE_SECOND and self._served_from_store(late):
            likely = "the lifetime is longer than declared, or entries never expire"
            return claim.fails(f"it was still replayed after {format_duration(age)}", likely, original + late, 1)
        if not (self._replayed(TTL) and self._was_decided(late[0])):
            return claim.undecided("a probe was refused, or came too late", "raise run.margin")
        return claim.holds(f"it was replayed within the lifetime, and decided anew after {format_duration(age)}")

    def _reconnect(self, claim: Claim) -> Finding:
        likely = "the store is kept in the connection, the session or one replica"
        replayed = self._replayed(REPLAY_RECONNECT)
        if lost := self._lost(claim, REPLAY_RECONNECT, "a duplicate after the reconnect", likely):
            # If it was in the store a moment before, this also explains the misses of other experiments.
            return replace(lost, priority=-3) if replayed else lost
        after = [copy for copy in replayed if copy.step == "reconnected"]
        if len(after) < max(1, len(self._view.of(REPLAY_RECONNECT, "reconnected"))):
            return claim.undecided("the duplicate after the reconnect got no answer")
        if not self._view.has_new_link(after[0]):
            return claim.undecided("the host kept its connection or session", "make the trigger connect anew")
        return claim.holds("it was replayed after the reconnect")

    def _rejections(self, claim: Claim) -> Finding:
        view = self._view
        pairs = [view.copies.get(resent.tag, []) for resent in view.of(STORED_REJECTION, "resend")]
        pair = next((pair for pair in pairs if len(pair) == 2 and view.is_refused(pair[0])), None)
        if not pair or (view.is_refused(pair[1]) and self._causes.came_before_store(pair[1])):
            return claim.undecided("the limiter gave no rejection to resend")
        if pair[1].outcome == ANSWERED and self._causes.came_before_store(pair[0], Chance.REAL):
            return claim.undecided("another control may have refused the request before the store saw it")
        in_time = view.latest(pair[1]) < view.earliest(pair[0]) + self._replay.ttl
        stored = view.is_refused(pair[1]) and not self._causes.of_others(pair[1])
        if not in_time or not (stored or pair[1].outcome == ANSWERED):
            return claim.undecided(
                "the duplicate came too late, or the limiter may still have been full", evidence=pair
            )
        observed = f"once the limiter had room, the duplicate was {'rejected again' if stored else 'answered'}"
        if stored == self._replay.rejections:
            return claim.holds(observed)
        return claim.fails(observed, f"the store {'keeps' if stored else 'does not keep'} rejections", pair, 3)


def _nothing_is_replayed(claim: Claim) -> Finding:
    why = "another failing check gives the cause"
    return claim.undecided("plain duplicates are not replayed either", why, blocked_by=DUPLICATE_CHECKS)
