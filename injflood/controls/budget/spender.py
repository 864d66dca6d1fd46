"""The steps that use a budget up, within the other quotas. Their sizes are found as the run goes: see sizing.py."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from injflood.controls.budget.keys import POLL, PROBE
from injflood.controls.budget.sizing import BULK, CROSS, MOST_PADDING, Goal, Price, Prompt, as_written, probe_padding
from injflood.history import ANSWERED, REJECTED
from injflood.history.marks import RPC_BATCH_STEP
from injflood.plan import Budget
from injflood.schedule.bodies import may_take_batches
from injflood.schedule.pace import TOGETHER
from injflood.schedule.steps import Send, Step, Wait
from injflood.schedule.writer import Writer

SAMPLE_SHARE = 0.25
FULL = 1.003
"""A share that is surely the whole budget."""
MOST_IDENTITIES = 6
_APPROACH, _BELOW, _STEP = 0.75, 0.013, 0.01
_MOST_REQUESTS = 2000
_MOST_TOP_UPS = 12
_ROUND_TRIP = 0.012
_AMPLE = 12
"""With room for this many requests, some can be spent on what is only a help."""
_MOST_PIECES = 14
_PROBES = 10
_LARGEST_BATCH = 50


class NoRoomError(Exception):
    """The other limits and budgets do not admit an experiment's requests in time."""


class Spender:
    def __init__(self, write: Writer, budget: Budget) -> None:
        self.write, self.budget = write, budget
        write.aim_at(budget)
        self.prompt = Prompt(write.target, write.text)
        self.largest = self._largest()
        """As a share of the budget, like every amount here."""
        if self.largest * _MOST_REQUESTS < 1:
            raise NoRoomError
        self.identities = write.identities[:1]
        if budget.scope == "global" and write.room() < _AMPLE + 1 / self.largest:
            self.identities = write.identities[:MOST_IDENTITIES]
        self.replicas: tuple[int, ...] = (0,)
        """Steps take them in turn."""
        self._padding = probe_padding(write.plan, budget)
        self._probe = budget.cost(self._padding, self._padding) / budget.amount
        self._rounds: dict[str, float] = {}
        self._round, self._steps, self._has_crossed = "", 0, False
        self._used = self._used_at = 0.0

    def begin(self, name: str, used: float = 0.0, **weights: float) -> None:
        """Start a round, with at least that much `used`. Earlier rounds count towards it by their `weights`."""
        self._round, self._rounds = name, {**weights, name: 1.0}
        self._used, self._used_at = used, self.write.now

    def label(self, stage: str) -> str:
        return f"{self._round}-{stage}"

    def room(self, cost: float = 0.0) -> int:
        return self.write.room(self.identities, self._tokens(cost))

    def make_room(self, count: int, cost: float) -> Iterator[Step]:
        return self.write.make_room(count, self.identities, self._tokens(cost))

    def refill(self, seconds: float) -> float:
        return seconds / self.budget.per if self.budget.algorithm == "token-bucket" else 0.0

    def sample(self, identities: tuple[str, ...] = ()) -> Iterator[Step]:
        """One large request shows what requests cost. A probe then shows what the probes that are refused would."""
        cost = min(SAMPLE_SHARE, self.largest)
        yield from self._send("sample", 1, self._goal(SAMPLE_SHARE), cost, identities)
        self._plan_on(cost / 8)  # It is sized on a guess.
        if self.room(self._probe) >= _AMPLE:
            yield from self._probes("price", 1, identities=identities)

    def spend(
        self, stage: str, share: float, identities: tuple[str, ...] = (), then: Sequence[float] = (), **goal: Any
    ) -> Iterator[Step]:
        """Reach the share in as few requests as will do, and keep room for requests of the costs in `then`."""
        write, identities = self.write, identities or self.identities
        for _ in range(_MOST_TOP_UPS):
            if (count := math.ceil(self._gap(share) / self.largest) - 1) > 0:
                yield from self._bulk(count, self._goal(share - self.largest / 2), identities)
            costs = [min(self._gap(share), self.largest), *then]
            yield from write.make_room(len(costs), identities, self._tokens(sum(costs) / len(costs)))
            if self._gap(share) <= self.largest:
                break
        else:
            raise NoRoomError
        spare = 2 if self.largest < 1 and self.room(self.largest) > len(costs) + 2 else 0
        yield from self._send(stage, 1, self._goal(share, **goal), costs[0], identities, spare)
        self._plan_on(share)

    def use_up(self, probes: int = 0) -> Iterator[Step]:
        """Leave no room for a probe, whether or not the target admits the request that crosses the budget."""
        # From the second time on, the sizer knows which kind of target it is, and needs only one of the two steps.
        yield from self._approach(0.97, _MOST_PIECES // 3)
        crossing = [] if self._has_crossed else [self._probe]
        yield from self.spend("land", FULL, then=crossing + probes * [self._probe], room_for=self._padding)
        with self._without_refill():
            yield from self._send(CROSS, len(crossing), self._goal(FULL), self._probe)
            self._has_crossed = True
            if probes:
                yield from self.until_refused()

    def measure(self, below: float = _BELOW, above: float = 0.0) -> Iterator[Step]:
        """Land `below` the end of the budget, and go past it in steps that are as small as there is room for."""
        pieces = yield from self._approach(0.98 - below, _MOST_PIECES)
        distance = below + FULL - 1
        steps = max(math.ceil(distance / self.largest), min(pieces, math.ceil(2 * distance / _STEP)))
        crossings = max(1, min(pieces, 8), math.ceil(above / _STEP))
        costs = [distance / steps] * steps + [(self._probe + above) / crossings] * crossings + [self._probe]
        yield from self.spend("land", 1 - below, then=costs, room_for=self._padding)
        with self._without_refill():
            goal = self._goal(FULL, smallest=_STEP / 2, room_for=self._padding)
            yield from self._send("step", steps, goal, costs[0])
            yield from self._send(CROSS, crossings, self._goal(FULL + above, smallest=_STEP), costs[steps])
            self._has_crossed = True
            yield from self.until_refused()

    def until_refused(self) -> Iterator[Step]:
        write, cap = self.write, self.write.plan.expect.concurrency
        yield from write.make_room(1, self.identities, self._padding)
        most = max(1, min(_PROBES, self.room(self._probe)))
        if cap and cap.requests == 1:  # The one place may be freed a moment after its reply.
            steps = []
            for number in range(most):
                steps += write.write_out([Wait(write.margin + 0.02)])
                steps += write.write_out(self._probes(PROBE, 1, int(not number), until=(REJECTED, 1)))
            yield from write.alternatives(steps)
        else:
            yield from self._probes(PROBE, most, until=(REJECTED, 1))
        write.rejections += 1

    def admitted_probes(self, count: int, identities: tuple[str, ...] = ()) -> Iterator[Step]:
        yield from self._probes(PROBE, count, count, identities)

    def overrun(self) -> Iterator[Step]:
        """Only if nothing was refused: go far enough past the budget that no window's edge can explain it."""
        if count := min(40, math.ceil(1.3 / min(self.largest, 0.15)), self.room()):
            goal = self._goal(2.3, smallest=0.0)
            yield self._step("overrun", count, 0, self.identities, 0.0, sizer=goal, until=(REJECTED, 1))

    def poll(self, moments: list[float], since: str) -> Iterator[Step]:
        """A probe at each of these times after the step `since` began, until one is admitted."""
        write, steps = self.write, []
        for moment in moments:
            steps += write.write_out([Wait(moment, since, "start")])
            with_room = write.write_out(self._probes(POLL, 1, until=(ANSWERED, 1)))
            if len(with_room) > 1:
                raise NoRoomError
            steps += with_room
        write.rejections += len(moments) - 1
        yield from write.alternatives(steps)

    def spare_batch(self, cost: float, is_spent: bool = False) -> Iterator[Step]:
        """Only where there is room to spare."""
        write = self.write
        if may_take_batches(write.target) and self.room(cost) >= _AMPLE and write.spare_rejections >= _AMPLE:
            yield self.batch(cost, is_spent)

    def batch(self, cost: float, is_spent: bool = False) -> Send:
        """A JSON-RPC batch of two calls of that cost, or of more calls if a prompt cannot cost so much."""
        cap, each = self.write.plan.expect.concurrency, min(cost, self.largest)
        most = 2 if is_spent else min(_LARGEST_BATCH, self.room(each) // 4, cap.requests if cap else _LARGEST_BATCH)
        count = max(2, min(most, int(2 * cost / each)))
        options: dict[str, Any] = {"pace": TOGETHER, "is_rpc_batch": True, "identities": self.identities[:1]}
        options |= {"sizer": Price(self.budget, self.prompt, each * self.budget.amount), "tokens": self._tokens(each)}
        return self.write.send(RPC_BATCH_STEP, count, rejections=count * is_spent, **options)

    def together(self, stage: str, count: int, cost: float, **options: Any) -> Step:
        """Requests of one size, whatever is left of the budget."""
        price = Price(self.budget, self.prompt, cost * self.budget.amount)
        return self._step(stage, count, count, self.identities, cost, sizer=price, **options)

    @contextmanager
    def _without_refill(self) -> Iterator[None]:
        """A bucket must not gain much while the last requests wait for other quotas."""
        began, waits = self.write.now, self.write.waits_for_room
        yield
        if self.write.waits_for_room > waits and self.refill(self.write.now - began) > FULL - 1:
            raise NoRoomError

    def _approach(self, share: float, most: int) -> Generator[Step, None, int]:
        """A target may reserve more than a large request costs, so small ones come last. Returns how many."""
        pieces = min(most, (self.room(_STEP) - _AMPLE) // 4)
        if pieces > 1 and self._gap(_APPROACH) > 0 and self.largest * pieces > 1 - _APPROACH:
            yield from self.spend(BULK, _APPROACH)
            goal = self._goal(share, smallest=1.5 * _STEP, room_for=self._padding)
            yield from self._send("approach", pieces, goal, (1 - _APPROACH) / pieces)
            self._plan_on(share)
        return pieces

    def _plan_on(self, used: float) -> None:
        self._used, self._used_at = used, self.write.now

    def _gap(self, share: float) -> float:
        """The most that is still to be spent, as far as it is known before the run."""
        return max(0.0, share - max(0.0, self._used - self.refill(self.write.now - self._used_at)))

    def _goal(self, share: float, **options: Any) -> Goal:
        return Goal(self.budget, self.prompt, share, tuple(self._rounds.items()), self.largest, **options)

    def _largest(self) -> float:
        """The cost of the largest request: one that a prompt can surely reach, and a quarter of any other budget."""
        others = [other for other in self.write.plan.expect.budgets if other is not self.budget]
        fitting = (other.amount / 4 / other.cost(1, 1) * self._token_price for other in others)
        return min([self.budget.cost(MOST_PADDING, 0), *fitting]) / self.budget.amount

    def _tokens(self, cost: float) -> int:
        """For the writer, which takes a reply to be as long as its prompt."""
        return math.ceil(cost * self.budget.amount / self._token_price)

    @cached_property
    def _token_price(self) -> float:
        """Of one token in and one out. A budget with other prices is hit hardest if they are both cheap here."""
        prices = {(each.input_price, each.output_price) for each in self.write.plan.expect.budgets}
        return self.budget.cost(1, 1) if len(prices) == 1 else 2 * min(self.budget.cost(1, 0), self.budget.cost(0, 1))

    def _bulk(self, count: int, goal: Goal, identities: tuple[str, ...]) -> Iterator[Step]:
        gap = self._gap(1.0)
        began, seconds = self.write.now, count * (_ROUND_TRIP + self.write.plan.provider.latency)
        if seconds < self.budget.per / 50:
            yield from self._send(BULK, count, goal, self.largest, identities)
        else:  # One by one, they would take too much of the window.
            yield from self.write.fill(
                self.label(BULK), count, identities, tokens=self._tokens(self.largest), sizer=goal
            )
        self._plan_on(min(goal.share, 1 - gap + count * self.largest - self.refill(self.write.now - began)))

    def _send(
        self, stage: str, usual: int, goal: Goal, cost: float, identities: tuple[str, ...] = (), spare: int = 0
    ) -> Iterator[Step]:
        """`usual` requests of about that cost, one by one, and up to `spare` more."""
        write, identities, tokens = self.write, identities or self.identities, self._tokens(cost)
        options = {"sizer": goal, "until": (REJECTED, 1)}
        write.rejections += stage == CROSS and usual > 0
        while usual > write.room(identities, tokens):
            yield from write.make_room(1, identities, tokens)
            if (count := max(1, write.room(identities, tokens))) >= usual:
                break
            yield self._step(stage, count, count, identities, cost, **options)
            usual -= count
        yield self._step(stage, max(1, usual + spare), usual, identities, cost, **options)

    def _probes(
        self, stage: str, count: int, usual: int = 1, identities: tuple[str, ...] = (), **options: Any
    ) -> Iterator[Step]:
        identities = identities or self.identities
        yield from self.write.make_room(usual, identities, self._padding)
        options |= {"params": self.prompt.params(self._padding), "padding": self._padding, "sizer": as_written}
        yield self._step(stage, count, usual, identities, 0.0, tokens=self._padding, **options)

    def _step(
        self, stage: str, count: int, usual: int, identities: tuple[str, ...], cost: float, **options: Any
    ) -> Step:
        self._steps += 1
        replica = self.replicas[self._steps % len(self.replicas)]
        options.setdefault("tokens", self._tokens(cost))
        options |= {"usual": usual, "identities": identities, "replicas": (replica,)}
        return self.write.send(self.label(stage), count, **options)
