"""Open a breaker by making the provider fail, and test how it counts the failures."""

import math
from collections.abc import Iterator
from functools import partial

from injflood.controls.breaker import names
from injflood.controls.breaker.model import LINGERING
from injflood.controls.breaker.script import Script
from injflood.plan import Breaker, Limit, Plan, Target
from injflood.schedule.draft import Draft, Turn, needs_meter
from injflood.schedule.steps import Step, Wait
from injflood.schedule.writer import Writer

FAILING = 500
_PROBES = 7
"""The requests from the last failure to the end of the cooldown, apart from those to replicas and a half-open one's."""
_USUAL_WINDOW = 10.5
"""opossum and Hystrix forget a call after ten seconds, which a plan may not say."""
_HAIR = 1e-9

Run = tuple[int, bool]
"""So many requests, and whether the provider fails them."""


class FailureScript(Script):
    def __init__(self, plan: Plan, target: Target, breaker: Breaker) -> None:
        super().__init__(plan, target, breaker)
        limits = plan.expect.limit
        self._slots = _PROBES + len(target.replicas) + 2 * (breaker.probes or 0)
        self._slots += 8 if any(limit.counts != "calls" for limit in limits) else 0
        slow = [limit for limit in limits if limit.memory > 0.01 * breaker.cooldown]
        self._calls = breaker.of or breaker.after
        own = min((limit.capacity for limit in slow if not limit.is_shared), default=math.inf)
        self._helpers = 0
        """How many further identities send the calls that lead up to the threshold of a global breaker."""
        if breaker.scope == "global" and own < 3 * self._calls + self._slots:
            self._helpers = max(0, min(len(plan.identities) - 2, math.ceil(3 * self._calls / own)))
        self.is_scarce = any(limit.capacity < self._slots or self._would_outlast_within(limit) for limit in slow)
        self.crowd_is_late = self.is_scarce
        self.needs = needs_meter(plan) or self._lacks_quota()
        self.alone = breaker.scope == "global"
        # A complete run waits for the breaker to close again. Any other leaves it open, and so must end with it.
        self._closes = plan.run.is_complete and not plan.run.chosen
        self.turn = Turn.USUAL if self._closes else Turn.FINAL

    def _reach(self, limit: Limit) -> int:
        """How many calls the limit admits at once on the way to the threshold."""
        return limit.capacity * (1 if limit.is_shared else max(self._helpers, 1))

    def _would_outlast_within(self, limit: Limit) -> bool:
        """Whether the failures would stop counting while the last one waits for room for all the probes."""
        spent = 0 if self._helpers and not limit.is_shared else self._calls
        return limit.capacity < spent + self._slots and limit.memory > (self.breaker.within or math.inf) / 4

    def _lacks_quota(self) -> str:
        breaker, calls = self.breaker, self._calls
        for limit in self.plan.expect.limit:
            if limit.capacity < 2 and limit.memory > 0.8 * breaker.cooldown:
                return "a limit of 2 or more: an empty quota would hide the open breaker"
            if calls // self._reach(limit) * limit.memory > 0.8 * (breaker.within or math.inf):
                return f"a limit of over {calls}, so that enough calls can fail within that time"
        return ""

    def counting(self) -> Iterator[Draft]:
        breaker = self.breaker
        within = (self.key("within"),) if breaker.within else ()
        if breaker.consecutive is not None:
            yield self.draft(names.COUNT_RESET, self._count_reset, settles=(self.key("consecutive"),))
        for name, is_kept in ((names.COUNT_KEPT, True), (names.COUNT_LAPSED, False)) if within else ():
            yield self.draft(name, partial(self._count_ages, is_kept), settles=within)

    def approach(self, write: Writer) -> Iterator[Step]:
        breaker, expect = self.breaker, self.plan.expect
        if breaker.share and breaker.of:
            # One failure too few. The successes after them push them out of the window again.
            failures = math.ceil(breaker.share * breaker.of - _HAIR) - 1
            yield from self._let_count_lapse(write)
            if failures:
                yield from self._lead_up(write, "approach", [(breaker.of - failures, False), (failures, True)], 1)
                yield write.send("approach")
            if not breaker.within:
                yield from self._send(write, "approach", (breaker.of - failures, False))
            return
        # Failures from other experiments may still count, and only an opening surely clears those.
        shares_breaker = self.alone or len(self.plan.identities) < 3
        may_be_raised = write.attempt or (shares_breaker and (expect.replay or expect.retries))
        if self._closes and may_be_raised and not (breaker.within or breaker.consecutive):
            yield from self._send(write, "trip", (breaker.after, True))
            yield from self.close(write)

    def open(self, write: Writer) -> Iterator[Step]:
        yield from self._let_count_lapse(write)
        yield from self._lead_up(write, "trip", self._runs(), 1 if self.is_scarce else self._slots - 1)

    def wait_for_room(self, write: Writer, count: int = 1) -> Iterator[Step]:
        yield from write.make_room(count)

    def close(self, write: Writer) -> Iterator[Step]:
        if self._closes:
            yield self.wait_out()
            yield from self._send(write, "close", (self.breaker.probes or 1, False))

    def _runs(self) -> list[Run]:
        """The shortest way to a threshold that every library takes for reached."""
        share, of = self.breaker.share, self.breaker.of
        if not (share and of):
            return [(self.breaker.after, True)]
        failures = min(of, math.floor(share * of + _HAIR) + 1)
        if not self.breaker.within:
            return [(of - failures, False), (failures, True)]
        # The share is passed as late as can be under `of` calls, which shows that fewer calls do not open it.
        before = min(of - failures, max(0, math.ceil((failures - 1) / share - _HAIR) - failures))
        return [(before, False), (failures - 1, True), (of - failures - before, False), (1, True)]

    def _let_count_lapse(self, write: Writer) -> Iterator[Step]:
        if self.breaker.consecutive:
            yield from self._send(write, "first", (1, False))
        elif self.breaker.within:
            yield from self._send(write, "first", (1, False))  # It shows that no earlier run left the breaker open.
            yield Wait(1.12 * self.breaker.within + write.margin + 2 * self.plan.expect.tick)
        elif self.breaker.consecutive is None:
            yield Wait(_USUAL_WINDOW)

    def _crew(self, write: Writer) -> tuple[str, ...]:
        """The second identity is left to be the neighbour."""
        return write.identities[2 : 2 + self._helpers] or write.identities[:1]

    def _send(self, write: Writer, label: str, *runs: Run) -> Iterator[Step]:
        """One by one, and within every quota."""
        crew = self._crew(write)
        for count, fails in runs:
            while count > 0:
                yield from write.make_room(1, crew)
                size = min(count, max(1, write.room(crew)))
                yield write.send(label, size, identities=crew, provider_status=FAILING if fails else 200)
                count -= size

    def _lead_up(
        self, write: Writer, label: str, runs: list[Run], probes: int, wait: Wait | None = None
    ) -> Iterator[Step]:
        """The probes follow the last failure at once, so it waits until there is room for them too."""
        if not wait:
            yield from write.make_room(1 + probes)
            yield from write.make_room(sum(count for count, _ in runs) + probes, self._crew(write))
        yield from self._send(write, label, *runs[:-1], (runs[-1][0] - 1, True))
        if wait:
            yield wait
        yield from write.make_room(1 + probes)
        yield write.send(label, provider_status=FAILING)

    def _count_reset(self, write: Writer) -> Iterator[Step]:
        """The threshold's number of failures, with a success after the first."""
        yield from self._let_count_lapse(write)
        yield from self._lead_up(write, "trip", [(1, True), (1, False), (self.breaker.after - 1, True)], 1)
        yield from self._probe(write, is_open=not self.breaker.consecutive)

    def _count_ages(self, is_kept: bool, write: Writer) -> Iterator[Step]:
        """The way to the threshold, with its last failure at about the time when its first call stops counting."""
        assert self.breaker.within
        # A window that moves in tenths may have dropped the first at nine tenths, which only a younger one rules out.
        # Slow failures blur the age of one that has lapsed, so that one is then tried closer to the end too.
        share = (0.87 if write.attempt % 2 else 0.905) if is_kept else 1.005 if write.attempt % 2 else 1.03
        age = share * self.breaker.within + (0 if is_kept else 2 * self.plan.expect.tick)
        runs = [run for run in self._runs() if run[0]]
        yield from self._let_count_lapse(write)
        yield from write.make_room(sum(count for count, _ in runs) + 1, self._crew(write))
        yield from self._send(write, "oldest", (1, runs[0][1]))
        runs[0] = runs[0][0] - 1, runs[0][1]
        yield from self._lead_up(write, "trip", runs, 1, Wait(age, "oldest"))
        yield from self._probe(write, is_open=is_kept)

    def _probe(self, write: Writer, is_open: bool) -> Iterator[Step]:
        yield from write.make_room(1)
        yield Wait(2 * LINGERING)
        yield write.send("probe")
        if is_open:
            yield from self.close(write)
