"""Hold the Remaining and Reset of a limit's headers against what the limiter went on to do.

A header may be written at any instant of its request, so a failure holds for every order inside those intervals.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from injflood.checks import limiters
from injflood.checks.analysis import Analysis
from injflood.checks.decisions import Op
from injflood.checks.findings import FAIL, PASS, Finding
from injflood.checks.limiters import ADMITTED, REJECTED
from injflood.checks.quotas import BREACH_CHECKS, Stretch, as_maybe
from injflood.checks.view import Claim, plural
from injflood.controls.limit.rejections import HINT_ROUNDING, must_stay_full
from injflood.history import CALL, Record
from injflood.plan import Limit

_ROUNDED_DOWN = 1.0
_FEW_SECONDS = 6.0
"""Whole seconds cannot show whether a wait this short is wrong by half."""
_FEW_SLOTS = 2
_MOST_REFUSALS = 2000
_MOST_MODELLED = 8
_TOO_SHORT = "it is too short, or comes from another window than the limiter's"
_NO_HEADER = "the target sends none in a dialect that injflood reads, or a proxy removes it"


@dataclass
class _Evidence:
    seen: int = 0
    modelled: int = 0
    wrong: list[tuple[str, str, list[Record]]] = field(default_factory=list)
    """What was observed, its likely cause, and the requests that show it."""
    bounded_above: bool = False
    bounded_below: bool = False


def check_headers(analysis: Analysis) -> Iterator[Finding]:
    view = analysis.view
    for name, expected, examine in (
        ("remaining", "Remaining says how many more requests are admitted", _Quota.examine_remaining),
        ("reset", "Reset says when there is room again", _Quota.examine_reset),
    ):
        findings = []
        for limit in (each for each in view.plan.expect.limit if name in each.quota_headers):
            found, quotas = _Evidence(), analysis.quotas
            for stretch in quotas.by_quota(limit, as_maybe(quotas.ops_of(limit), quotas.maybe_not_by(limit))):
                examine(_Quota(analysis, stretch), found)
            findings.append(_judge(analysis, view.claim(f"limit.{name}", expected), name, found))
        yield from sorted(findings, key=lambda each: (each.verdict == PASS, each.verdict != FAIL))[:1]


def _judge(analysis: Analysis, claim: Claim, name: str, found: _Evidence) -> Finding:
    view, header = analysis.view, name.title()
    if view.target.trigger or view.target.command:
        return claim.undecided(
            "this target's replies have no HTTP headers", "remove expect.limit.quota_headers, or waive it"
        )
    refusals = [call for call in view.calls if view.is_refused(call)]
    if refusals and all(getattr(call, name) is None for call in view.calls):
        return claim.fails(f"no reply had a {header} header", _NO_HEADER, refusals[:3])
    if any(not breach.doubt for breach in analysis.quotas.breaches):
        why = "another failing check gives the cause"
        return claim.undecided("the requests do not fit the declared limit", why, blocked_by=BREACH_CHECKS)
    if found.wrong:
        return claim.fails(*min(found.wrong, key=lambda each: each[2][0].sent))
    if not (found.bounded_above and found.bounded_below):
        why = "the run must fill this limit from an unused quota, with no reply lost"
        return claim.undecided(f"a wrong {header} could have gone unnoticed", why)
    return claim.holds(f"it fit the history on {plural(found.seen, 'request')}")


class _Quota:
    """The requests on one quota."""

    def __init__(self, analysis: Analysis, stretch: Stretch) -> None:
        self._limit, self._records, self._view = stretch.limit, analysis.decisions.records, analysis.view
        self._limits, tick = analysis.view.plan.expect.limit, analysis.view.plan.expect.tick
        self._widened = stretch.ops
        # A coarse clock blurs durations, but not the order of requests.
        self._ops = sorted((op[0] + tick, max(op[1] - tick, op[0] + tick), op[2], op[3]) for op in stretch.ops)
        self._memory = limiters.memory(self._limit.policy, len(self._ops)) + 2 * tick
        self._known_from = -math.inf if stretch.surely_new else self._ops[0][0] + self._memory
        """Until then, traffic from before the run may still count."""
        spending = [op for op in self._ops if self._may_spend(op)]
        self._starts = [op[0] for op in spending]
        self._ends = sorted(op[1] for op in spending)
        unsure = (op[2] != ADMITTED and self._records[op[3]].method != CALL for op in spending)
        self._unsure_before = list(accumulate(unsure, initial=0))
        self._admissions = [op for op in self._ops if op[2] == ADMITTED]
        refusals = [op for op in self._ops if op[2] == REJECTED]
        # In a flood, the first few and an even sample of the rest show all that the others would.
        self._refusals = refusals[:_MOST_REFUSALS] + refusals[_MOST_REFUSALS :: 1 + len(refusals) // _MOST_REFUSALS]

    def examine_remaining(self, found: _Evidence) -> None:
        limit, busy_since, busy_until = self._limit, -math.inf, -math.inf
        for op in self._ops:
            if op[0] - busy_until > self._memory:
                busy_since = op[0]
            busy_until = max(busy_until, op[1]) if self._may_spend(op) else busy_until
            record = self._records[op[3]]
            if (said := record.remaining) is None or op[2] not in (ADMITTED, REJECTED) or not self._describes(record):
                continue
            found.seen += 1
            written_by = self._view.latest(record)
            # Time alone never takes room away, so only the requests in between can have used what was left.
            if refusal := _first_after(self._refusals, written_by):
                most = self._spent_by_others(op, refusal)
                if said > most + limit.overshoot:
                    observed = f"a reply said {said:,} remained, but at most {most:,} more came before a refusal"
                    likely = "it is worked out before the request is counted, or from another counter than the limit's"
                    found.wrong.append((observed, likely, [record, self._records[refusal[3]]]))
                found.bounded_above |= said + limit.overshoot >= most and (said > 0 or limit.capacity <= _FEW_SLOTS)
            # A bucket's slots come back one after another, so a request counts for as long as the bucket is in use.
            since = busy_since if limit.algorithm == "token-bucket" else op[0] - self._memory
            least = limit.capacity - self._spent_between(since, written_by)
            if op[0] >= self._known_from and least >= 0:
                if said < least and not self._another_may_have(said, record):
                    observed = f"a reply said {said:,} remained, when at least {least:,} did"
                    likely = "it counts a request twice, does not recover, or is of a limit that the plan lacks"
                    found.wrong.append((observed, likely, [record]))
                found.bounded_below |= said <= least + limit.overshoot + self._unsure_between(since, written_by)

    def examine_reset(self, found: _Evidence) -> None:
        """Targets mean either the next slot or the whole quota by it, so anything between the two is right."""
        longest: tuple[float, Op] | None = None
        for op in self._admissions + self._refusals:
            record = self._records[op[3]]
            # A refusal that shows room was written after a slot came back.
            is_stale = op[2] == REJECTED and record.remaining
            if (said := record.reset) is None or is_stale or not self._describes(record):
                continue
            found.seen += 1
            if not self._another_may_have(record.remaining or 0, record):
                found.bounded_above = True
                if said > (whole_in := self._whole_again(op) - op[0]) + HINT_ROUNDING:
                    observed = f"a reply said {said:,.6g} s, but the quota was whole again within {whole_in:,.4g} s"
                    likely = "it is in milliseconds, or gives the window's length in place of the time that is left"
                    found.wrong.append((observed, likely, [record]))
            if op[2] == REJECTED:
                if later := self._refused_again(op, said):
                    found.wrong.append(
                        (f"a refusal said {said:.4g} s, but another came after that", _TOO_SHORT, [record, later])
                    )
                found.bounded_below = (
                    found.bounded_below or said <= _FEW_SECONDS or bool(self._refused_again(op, said / 2))
                )
                longest = max(longest or (said, op), (said, op)) if op[0] >= self._known_from else longest
        if longest and found.modelled < _MOST_MODELLED:
            found.modelled += 1
            said, op = longest
            if self._must_stay_full(op, said):
                observed = f"a refusal said {said:.4g} s, but no slot can have come back by then"
                found.wrong.append((observed, _TOO_SHORT, [self._records[op[3]]]))
            found.bounded_below = found.bounded_below or self._must_stay_full(op, said / 2)

    def _refused_again(self, refusal: Op, wait: float) -> Record | None:
        """A refusal after the wait, if no other request can have taken the slot."""
        later = _first_after(self._refusals, refusal[1] + wait + _ROUNDED_DOWN + 2 * self._view.plan.expect.tick)
        return self._records[later[3]] if later and not self._spent_by_others(refusal, later) else None

    def _must_stay_full(self, refusal: Op, wait: float) -> bool:
        return must_stay_full(self._limit, self._widened, refusal[1], wait + _ROUNDED_DOWN, self._view.plan.expect.tick)

    def _whole_again(self, op: Op) -> float:
        """The latest moment at which the quota would have been as new, had nothing more been sent."""
        last_spent = self._view.latest(self._records[op[3]])
        earlier = bisect_left(self._ends, op[0])
        if earlier and op[0] >= self._known_from and not self._spent_between(op[0], last_spent):
            last_spent = self._ends[earlier - 1]
        moment = last_spent + self._memory
        is_fixed = self._limit.algorithm == "fixed-window" and op[2] == REJECTED
        if is_fixed and (admission := _first_after(self._admissions, op[1])):  # it was in a new window
            moment = min(moment, admission[1])
        return max(moment, op[0])

    def _spent_by_others(self, first: Op, last: Op) -> int:
        return self._spent_between(first[0], last[1]) - self._may_spend(first) - self._may_spend(last)

    def _may_spend(self, op: Op) -> bool:
        return op[2] != REJECTED or self._limit.rejections_charged

    def _spent_between(self, start: float, end: float) -> int:
        """The most slots that can have been taken in this time."""
        return bisect_right(self._starts, end) - bisect_left(self._ends, start)

    def _unsure_between(self, start: float, end: float) -> int:
        """How many set-up requests may or may not have taken one. Each shifts every later figure alike."""
        first = bisect_left(self._starts, start)
        last = min(first + self._limit.capacity, bisect_right(self._starts, end))
        return self._unsure_before[max(first, last)] - self._unsure_before[first]

    def _describes(self, record: Record) -> bool:
        """Whether the headers may be this limit's, and not surely those of another in the plan."""
        return _is_named(self._limit, record) or not any(_is_named(other, record) for other in self._limits)

    def _another_may_have(self, left: int, record: Record) -> bool:
        """Headers that name no limit may give the lowest of several."""
        others = [each for each in self._limits if each is not self._limit]
        if _is_named(self._limit, record):
            others = [each for each in others if _is_named(each, record)]
        sent = len(self._records)
        return any(other.capacity - (sent if other.is_shared else len(self._ops)) <= left for other in others)


def _first_after(ops: list[Op], moment: float) -> Op | None:
    at = bisect_right(ops, (moment, math.inf))
    return ops[at] if at < len(ops) else None


def _is_named(limit: Limit, record: Record) -> bool:
    return record.quota in (limit.requests, limit.capacity) and record.quota_window in (None, limit.per)
