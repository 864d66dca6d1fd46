"""Mutants of the rate limits. Each changes one limit and leaves the others sound."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.simulator.gateway import Fault
from benchmarks.simulator.mutants.mutant import FOREVER, Hidden, Mutant, Subject, describe
from benchmarks.simulator.mutants.reach import longest_refusal
from injflood.plan import Limit

TOO_MANY, TOO_FEW, RECOVERS, WINDOW = "limit.too-many", "limit.too-few", "limit.recovers", "limit.window"
_SHORTEST_HALVED = 6.0
_FEW_ROUND_TRIPS = 0.1
_ALGORITHMS = ("sliding-log", "fixed-window", "sliding-counter", "token-bucket")


def mutants(subject: Subject) -> Iterator[Mutant]:
    limits = subject.build.expect.limit
    if not limits:
        return
    for index, limit in enumerate(limits):
        one = _OneLimit(subject, index, limit)
        for family in (one.counts, one.bursts, one.windows, one.algorithms, one.scopes, one.charges, one.faults):
            yield from family()
    never_rejects = Hidden.SAME_BEHAVIOUR if all(limit.queue == "unbounded" for limit in limits) else None
    yield subject.with_fault("provider-before-rejection", "limit.before-provider", hidden=never_rejects)
    if not any(limit.queue for limit in limits):
        yield subject.with_fault("shape-takes-no-slot", "limit.shapes", hidden=subject.if_no_shape)
        # A client gains nothing from a batch where a new session brings a new quota, or one call runs at a time.
        is_moot = any("session" in limit.scope for limit in limits) or subject.reach.most_in_flight(["identity"]) < 2
        hidden = subject.if_no_batches or (Hidden.SAME_BEHAVIOUR if is_moot else None)
        yield subject.with_fault("batch-takes-one-slot", "limit.batch", hidden=hidden)
    if policy := next((limit.on_store_outage for limit in limits if limit.on_store_outage), None):
        keys = {"on_store_outage": "open" if policy == "closed" else "closed"}
        expect = subject.build.expect.model_copy(update={"limit": [each.model_copy(update=keys) for each in limits]})
        build = replace(subject.build, expect=expect)
        hidden = None if subject.plan.hooks.stop_store else Hidden.NO_OUTAGE
        yield Mutant("wrong-outage-policy", f"every limit: {describe(keys)}", ("limit.store-outage",), build, hidden)


@dataclass(frozen=True)
class _OneLimit:
    subject: Subject
    index: int
    limit: Limit

    @property
    def _is_bucket(self) -> bool:
        return self.limit.algorithm == "token-bucket"

    @property
    def _if_not_reached(self) -> Hidden | None:
        return None if self.subject.reach.can_fill(self.limit, self.index) else Hidden.LIMIT_NOT_REACHED

    def counts(self) -> Iterator[Mutant]:
        limit, subject = self.limit, self.subject
        yield self._changed("no-limit", TOO_MANY)
        if limit.burst and limit.refill == "smooth":
            yield from self._rates()
            return
        for kind, requests in subject.higher_counts(limit.requests + limit.overshoot):
            yield self._changed(kind, TOO_MANY, requests=requests, overshoot=0)
        for kind, requests in subject.lower_counts(limit.requests, least=0):
            yield self._changed(kind, TOO_FEW, requests=requests, overshoot=0)

    def _rates(self) -> Iterator[Mutant]:
        """Beside a burst, `requests` only sets the time between tokens, which has the resolution of a duration."""
        limit, subject = self.limit, self.subject
        for kind, per in subject.shorter(limit.per):
            requests = math.ceil((limit.requests + limit.overshoot) * limit.per / per)
            yield self._changed(f"refill-{kind}", TOO_MANY, RECOVERS, requests=requests, overshoot=0)
        for kind, per in subject.longer(limit.per):
            if requests := math.floor(limit.requests * limit.per / per):
                yield self._changed(f"refill-{kind}", TOO_FEW, RECOVERS, requests=requests, overshoot=0)

    def bursts(self) -> Iterator[Mutant]:
        limit, subject = self.limit, self.subject
        if not self._is_bucket or limit.behaviour == "fixed-window":
            return
        burst = limit.burst or limit.requests
        for cause, declared, moves in (
            (TOO_MANY, burst + limit.overshoot, subject.higher_counts),
            (TOO_FEW, burst, subject.lower_counts),
        ):
            for kind, moved in moves(declared):
                is_fine = abs(moved - declared) * limit.per / limit.requests <= subject.blur
                hidden = Hidden.FINER_THAN_CLOCK if is_fine else None
                yield self._changed(f"burst-{kind}", cause, hidden=hidden, burst=moved, overshoot=0)

    def windows(self) -> Iterator[Mutant]:
        limit, subject = self.limit, self.subject
        for kind, per in subject.shorter(limit.per):
            is_allowed = self._is_bucket and limit.requests / per <= (limit.requests + limit.overshoot) / limit.per
            causes = (RECOVERS, TOO_MANY) if limit.burst else (RECOVERS,)
            name = "recovers-early" if kind == "far-short" else f"window-{kind}"
            yield self._changed(name, *causes, hidden=Hidden.SAME_BEHAVIOUR if is_allowed else None, per=per)
        for kind, per in subject.longer(limit.per):
            causes = (RECOVERS, TOO_FEW) if limit.burst else (RECOVERS,)
            yield self._changed(f"window-{kind}", *causes, per=per, overshoot=0)
        yield self._changed("never-recovers", RECOVERS, per=FOREVER)

    def algorithms(self) -> Iterator[Mutant]:
        """Algorithms differ only in when a slot comes back, so a wrong one is also a wrong recovery."""
        limit = self.limit
        burst = limit.burst or limit.requests
        for algorithm in _ALGORITHMS:
            if algorithm in (limit.algorithm, limit.behaviour):
                continue
            align = self.subject.draw.choice(["clock", "first-request"])
            keys = {"algorithm": algorithm, "burst": None, "align": align if algorithm in _ALGORITHMS[1:3] else None}
            keys["refill"] = "smooth"
            hidden = self._if_alike(limit.model_copy(update=keys))
            if (limit.algorithm, algorithm) == ("sliding-log", "fixed-window"):
                yield self._changed("fixed-window-as-sliding", WINDOW, hidden=hidden, **keys)
            else:
                count = () if burst == limit.requests else (TOO_MANY,) if burst < limit.requests else (TOO_FEW,)
                yield self._changed(
                    f"{algorithm}-for-{limit.algorithm}", WINDOW, RECOVERS, *count, hidden=hidden, **keys
                )
        if limit.align:
            align = "clock" if limit.align == "first-request" else "first-request"
            yield self._changed(f"aligned-to-{align}", WINDOW, RECOVERS, align=align)

    def scopes(self) -> Iterator[Mutant]:
        subject, scope = self.subject, set(self.limit.scope) - {"global"}

        def rescoped(kind: str, parts: set[str], hidden: Hidden | None, *causes: str) -> Mutant:
            parted = self.limit.model_copy(update={"scope": sorted(parts) or ["global"]})
            # A quota that is split so finely that nobody can fill it is the same as no limit.
            is_gone = parts > scope and not subject.reach.can_fill(parted, self.index)
            return self._changed(kind, *causes, *([TOO_MANY] if is_gone else []), hidden=hidden, scope=parted.scope)

        if "session" in scope:
            yield rescoped(
                "sessions-share", scope - {"session"} | {"identity"}, None, "limit.survives-reconnect", TOO_FEW
            )
        else:
            kind = "shared-bucket" if "identity" in scope else "limit-per-identity"
            yield rescoped(kind, scope ^ {"identity"}, subject.if_one_identity, "limit.neighbour")
            yield rescoped("reconnect-refills", scope | {"session"}, None, "limit.survives-reconnect")
        kind = "tools-share" if "tool" in scope else "limit-per-tool"
        yield rescoped(kind, scope ^ {"tool"}, subject.if_one_tool, "limit.tools")

    def charges(self) -> Iterator[Mutant]:
        limit = self.limit
        kind = "rejections-not-charged" if limit.rejections_charged else "rejections-charged"
        hidden = Hidden.SAME_BEHAVIOUR if limit.algorithm == "fixed-window" else None
        if limit.may_charge_rejections:
            yield self._changed(
                kind, "limit.rejections", hidden=hidden, rejections_charged=not limit.rejections_charged
            )
        if limit.counts != "calls":
            # Only the legacy era has `initialize`, and "all" obliges a limiter to count nothing else.
            obliged = ["initialize"] if limit.counts == "all" else limit.counts
            is_sent = self.subject.plan.targets[0].era == "legacy" or obliged != ["initialize"]
            yield self._changed(
                "set-up-free", TOO_MANY, hidden=None if is_sent else Hidden.SAME_BEHAVIOUR, counts="calls"
            )
        elif {"session", "tool"}.isdisjoint(limit.scope) and not limit.queue:
            # Requests to list the tools go one by one, and a quick bucket has refilled by the next.
            is_quick = limit.behaviour == "token-bucket" and limit.per / limit.requests < _FEW_ROUND_TRIPS
            hidden = Hidden.SAME_BEHAVIOUR if is_quick else None
            yield self._changed("set-up-charged", TOO_FEW, hidden=hidden, counts=["initialize", "tools/list"])

    def faults(self) -> Iterator[Mutant]:
        limit, subject = self.limit, self.subject
        is_alone = subject.reach.most_in_flight(limit.scope) <= 1 + limit.overshoot
        yield self._faulty("limit-race", "limit.atomic", hidden=Hidden.SAME_BEHAVIOUR if is_alone else None)
        yield self._faulty("limit-leaks", TOO_MANY)
        if "session" not in limit.scope:  # A session lives on one replica.
            yield self._faulty("limit-per-replica", "limit.shared", hidden=subject.if_one_replica)
        yield self._faulty("limit-per-connection", "limit.shared", "limit.survives-reconnect")
        if limit.quota_headers:
            # Headers give whole seconds, and a target may round them down.
            is_debt_free = limit.behaviour == "token-bucket" and not subject.build.habits.allows_debt
            longest = limit.per / limit.requests if is_debt_free else longest_refusal(limit)
            hidden = Hidden.SAME_BEHAVIOUR if longest <= _SHORTEST_HALVED else None
            yield self._faulty(
                "remaining-one-too-high", "limit.remaining", hidden=Hidden.SAME_BEHAVIOUR if limit.overshoot else None
            )
            yield self._faulty(
                "remaining-one-too-low",
                "limit.remaining",
                hidden=Hidden.SAME_BEHAVIOUR if limit.overshoot or limit.capacity == 1 else None,
            )
            yield self._faulty("headers-missing", "limit.remaining", "limit.reset")
            yield self._faulty("reset-in-ms", "limit.reset")
            yield self._faulty("reset-halved", "limit.reset", hidden=hidden)
        if limit.retry_hint:
            hidden = Hidden.FINER_THAN_CLOCK if longest_refusal(limit) <= 2 * subject.blur else None
            yield self._faulty("retry-hint-in-ms", "limit.retry-hint")
            yield self._faulty("retry-hint-missing", "limit.retry-hint")
            yield self._faulty("retry-hint-halved", "limit.retry-hint", hidden=hidden)
            if subject.plan.expect.tick < 1:
                yield self._faulty("retry-hint-rounded-down", "limit.retry-hint", hidden=hidden)

    def _changed(self, kind: str, *causes: str, hidden: Hidden | None = None, **keys: Any) -> Mutant:
        """Without `keys` the limit is removed. A mutant shows only if it, or the claim, can be made to refuse."""
        build, changed = self.subject.build, self.limit.model_copy(update=keys)
        limits = [*build.expect.limit]
        limits[self.index : self.index + 1] = [changed] if keys else []
        if not (hidden or (keys and self.subject.reach.can_fill(changed, self.index))):
            hidden = self._if_not_reached
        build = replace(build, expect=build.expect.model_copy(update={"limit": limits}))
        return Mutant(kind, f"limit {self.index + 1}: {describe(keys)}", causes, build, hidden)

    def _faulty(self, kind: Fault, *causes: str, hidden: Hidden | None = None) -> Mutant:
        build = replace(self.subject.build, faults=self.subject.build.faults | {kind}, faulty_limit=self.index)
        return Mutant(kind, f"limit {self.index + 1}: {kind}", causes, build, hidden or self._if_not_reached)

    def _if_alike(self, changed: Limit) -> Hidden | None:
        """With room for one request, several algorithms are the same."""
        if (self.limit.requests, self.limit.burst or 1) != (1, 1):
            return None
        rounds_up = self.subject.build.habits.rounds_up
        is_alike = _lone_slot(self.limit, rounds_up=False) & _lone_slot(changed, rounds_up)
        return Hidden.SAME_BEHAVIOUR if is_alike else None


def _lone_slot(limit: Limit, rounds_up: bool) -> set[str]:
    """When a limiter with one slot may free it: a whole window after it was taken, or at the clock's next edge."""
    if limit.behaviour in ("sliding-log", "token-bucket"):
        return {"first-request"}
    aligns: set[str] = {limit.align} if limit.align else {"clock", "first-request"}
    if limit.behaviour == "fixed-window":
        return aligns
    return set() if rounds_up else aligns & {"clock"}
