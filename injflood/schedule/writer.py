"""The vocabulary in which experiments are written. The writer also keeps account of what their steps spend."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from injflood.history import REJECTED, AskedAgain, History
from injflood.plan import Limit, Plan, Target
from injflood.schedule.bodies import params_for, request_text
from injflood.schedule.pace import Pace
from injflood.schedule.quotas import quotas_of
from injflood.schedule.steps import Hook, ObeyHint, Reconnect, Send, Step, Wait

WORTH_WAITING = 5.0
"""A window this short is waited out whenever that removes a doubt."""
HOOK_SECONDS = 0.5
_ROUND_TRIP, _SLOW_ROUND_TRIP = 0.012, 0.1
_BURST_GAP = 0.01
_MOST_ROUNDS = 20_000
_FILLS, _PROBES = 3.5, 60
"""Measuring a limit takes at most this many times its count, and this many requests more."""


class TooLongError(Exception):
    """Other limits would slow the experiment down to more rounds than a schedule can hold."""


@dataclass
class Counter:
    """Hands out the run's request ids and tags."""

    ids: int = 1
    tags: int = 1


class Use(NamedTuple):
    """What one Send spends on a sound target. Times count from the start of the experiment."""

    start: float
    end: float
    identities: tuple[str, ...]
    amounts: dict[tuple[int, str], float]
    """By the quota's index and its owner. A rejected request may be charged, so it counts."""
    at_once: int


class _Moment(NamedTuple):
    likely: float
    earliest: float
    """If every reply came at once. Only this tells when a quota has surely come back."""


class Writer:
    """Writes the steps of one experiment, and of those that follow it in the same window."""

    def __init__(self, plan: Plan, target: Target, identities: tuple[str, ...], counter: Counter) -> None:
        """The first identity is the experiment's own, and the second is its neighbour."""
        self.plan, self.target, self.identities, self._counter = plan, target, identities, counter
        self.earlier = History()
        """What the run has recorded so far, for an experiment that is asked again."""
        self.rejected_before = 0
        """How many rejections the breaker has all but surely counted already."""
        self.quotas = quotas_of(plan)
        self.uses: list[Use] = []
        self._aimed: set[int] = set()
        self.filled: set[int] = set()
        """The indexes of the quotas that the steps may use up."""
        self.waits_for_room = 0
        """How often the steps have waited for a quota that they do not aim at."""
        self.rejections = 0
        """The most that a sound target gives."""
        self.surely_rejected = 0
        self.rejected_as: set[str] = set()
        """The identities that may get them."""
        self.needs_zero_count = self.surely_opens = False
        """Whether the breaker's count must be zero at the start, and whether it is zero again after the cooldown."""
        self.opened_at: float | None = None
        """When the breaker may last have been opened on purpose."""
        self._now = _Moment(0.0, 0.0)
        self._marks: dict[tuple[str, str], _Moment] = {}
        self._spent: dict[tuple[int, str], deque[tuple[float, float]]] = defaultdict(deque)
        self._totals: dict[tuple[int, str], float] = defaultdict(float)
        self._in_session: set[str] = set()
        self._turn = 0
        self._bodies: dict[str, int] = {}

    @property
    def now(self) -> float:
        return self._now.likely

    @property
    def attempt(self) -> int:
        """0 for the first schedule of a run, and one more each time that the run asks again."""
        return len(self.earlier.of(AskedAgain)) + 1 if self.earlier.records else 0

    @property
    def round_trip(self) -> float:
        """Of an admitted request."""
        return _ROUND_TRIP + self.plan.provider.latency

    @cached_property
    def limit(self) -> Limit:
        limit = self.plan.expect.tightest
        assert limit, "only experiments on a limit ask for it"
        return limit

    @property
    def full(self) -> int:
        """This many surely use up an idle quota."""
        return self.limit.capacity + self.limit.overshoot

    @cached_property
    def text(self) -> str:
        return request_text(self.plan)

    @property
    def margin(self) -> float:
        return self.plan.run.margin

    @property
    def spare_rejections(self) -> float:
        """How many more rejections it can cause before a breaker that counted from zero would open."""
        breaker = self.plan.expect.breaker
        return breaker.after - 1 - self.rejections if breaker else math.inf

    def write_out(self, steps: Iterable[Step]) -> list[Step]:
        """Take the steps one by one, so that whatever writes the next one sees the time that has passed."""
        written = []
        for step in steps:
            written.append(step)
            if isinstance(step, Wait):
                self._wait(step)
            elif isinstance(step, ObeyHint | Hook):
                self._advance(step.usual if isinstance(step, ObeyHint) else HOOK_SECONDS, 0.0)
            elif isinstance(step, Reconnect):
                self._in_session.discard(step.identity)
        return written

    def send(
        self,
        label: str,
        count: int = 1,
        *,
        body: str = "",
        neighbour: bool = False,
        usual: int | None = None,
        rejections: int = 0,
        tokens: int = 0,
        in_turn: bool = True,
        spare_slots: int = 0,
        **options: Any,
    ) -> Send:
        """Distinct requests, or copies of the request that `body` names.

        On a sound target `usual` of them are sent and up to `rejections` refused. `tokens` is the padding in each.
        Several identities go on `in_turn` from the last step's, so that each spends the same.
        `spare_slots` are kept free for what only a broken target would admit.
        """
        is_stored = body in self._bodies and bool(self.plan.expect.replay)
        if body and body not in self._bodies:
            self._bodies[body] = self._take_tags(1)
        options.setdefault("params", self._params)
        options.setdefault("identities", (self.identities[neighbour],))
        crew = options["identities"]
        if in_turn and len(crew) > 1:
            options["identities"] = self._next_in_turn(crew)[:count]
            self._turn += count if usual is None else usual
        if rejections or options.get("until"):
            self.rejected_as.update(crew)
        if body:
            options["repeats"] = 1.0
        first_tag = self._bodies[body] if body else self._take_tags(count)
        sent = count if usual is None else usual
        send = Send(
            label=label, count=count, first_id=self._take_ids(count), first_tag=first_tag, usual=sent, **options
        )
        decided = sent
        if body and self.plan.expect.replay:  # A duplicate may find its entry gone, unless it follows the original.
            decided = int(not is_stored or not send.pace)
        elif rejections and send.pace and self.room(crew, tokens) > sent:
            decided += 1  # One slot of the other quotas stays free, so that they cannot explain these rejections.
        self._account(send, sent, decided + spare_slots, tokens)
        self.rejections += rejections
        return send

    def again(self, label: str, send: Send) -> Send:
        """The last request of an earlier step once more, which is the one that ended it."""
        once = replace(send, count=1, until=None, skip=0, pace=None, waits=0.0)
        resend = replace(once, label=label, first_id=self._take_ids(1), repeats_last_of=send.label)
        self._account(resend, 1, 1, 0)
        self.rejections += 1
        return resend

    def burst(self, label: str, count: int, **options: Any) -> Send:
        """Well inside the shortest window, however slowly the target answers."""
        shortest = min((limit.memory for limit in self.plan.expect.limit), default=math.inf)
        options.setdefault("pace", Pace(min(count * _BURST_GAP, max(1.0, count / 1000), shortest / 20)))
        return self.send(label, count, **options)

    def aim_at(self, claim: object) -> None:
        """Declare that the steps use up this limit or budget on purpose. They keep within all others."""
        self._aimed |= {at for at, quota in enumerate(self.quotas) if claim is quota.limit or claim is quota.budget}
        self.filled |= self._aimed

    def crew_for(self, limit: Limit) -> tuple[str, ...]:
        """Enough identities to use up a shared limit a few times without meeting their own, if the plan has them."""
        if not limit.is_shared:
            return self.identities[:1]
        own = (quota.requests_in(quota.size - quota.set_up_cost) for quota in self.quotas if not quota.is_shared)
        each = max(1, min(own, default=math.inf))
        fewest, ample = (
            math.ceil((requests + limit.overshoot) / each)
            for requests in (1.06 * limit.capacity + 2, _FILLS * limit.capacity + _PROBES)
        )
        # A first attempt leaves half of the identities to the other experiments.
        free = len(self.identities) // (1 if self.attempt else 2) if self.plan.run.is_complete else 0
        return self.identities[: max(2, fewest, min(ample, free))]

    def room(self, identities: tuple[str, ...] = (), tokens: int = 0, lasting: float = 0.0) -> int:
        """How many requests these identities can send now without meeting a quota that is not aimed at.

        With `lasting`, only quotas that take longer than that to come back are counted.
        """
        rooms = self._rooms(identities or self.identities[:1], tokens)
        return min((room for (at, _), room in rooms if self.quotas[at].seconds > lasting), default=10**12)

    def make_room(self, count: int, identities: tuple[str, ...] = (), tokens: int = 0) -> Iterator[Wait]:
        """Wait until there is room for `count` requests, or as much room as there can be."""
        if len(self.uses) > _MOST_ROUNDS:
            raise TooLongError
        short = [key for key, room in self._rooms(identities or self.identities[:1], tokens) if room < count]
        if ends := [self._spent[key][-1][0] + self.quotas[key[0]].seconds for key in short if self._spent[key]]:
            self.waits_for_room += 1
            yield Wait(max(ends) - self._now.earliest)

    def fill(self, label: str, count: int, identities: tuple[str, ...] = (), **options: Any) -> Iterator[Step]:
        """Requests that a sound target admits, in bursts that keep within the cap and the quotas not aimed at."""
        identities, cap = identities or self.identities[:1], self.plan.expect.concurrency
        while count > 0:
            yield from self.make_room(1, identities, options.get("tokens", 0))
            size = min(count, max(1, self.room(identities, options.get("tokens", 0))))
            if cap and cap.requests < min(size, 4):
                options["pace"] = None
                yield self.send(label, size, identities=identities, **options)
            else:
                size = min(size, cap.requests - (size > cap.requests)) if cap else size
                yield self.burst(label, size, identities=identities, **options)
            count -= size

    def until_refused(
        self, label: str, most: int, identities: tuple[str, ...] = (), usual: int = 1, **options: Any
    ) -> Iterator[Step]:
        """One request after another until one is rejected, at a time when no other quota can be the cause."""
        identities, tokens = identities or self.identities[:1], options.get("tokens", 0)
        yield from self.make_room(min(usual, 2), identities, tokens)
        yield from self.clear_the_cap(self.limit.memory / 50 if self.plan.expect.limit else 0.0)
        steps: list[Step] = []
        while True:
            size = min(most, max(1, self.room(identities, tokens)))
            sent = min(size, usual)
            steps.append(self.send(label, size, identities=identities, until=(REJECTED, 1), usual=sent, **options))
            most, usual = most - size, usual - sent
            if usual <= 0 or most <= 0:
                break
            steps += self.write_out(self.make_room(1, identities, tokens))
        self.rejections += 1
        yield from self.alternatives(steps)

    def clear_the_cap(self, at_most: float) -> Iterator[Wait]:
        """A place under the cap may be freed a moment after its reply, and could explain a refusal until then."""
        if self.plan.expect.concurrency and self.uses:
            yield Wait(min(self.margin, at_most))

    def alternatives(self, steps: list[Step]) -> Iterator[Step]:
        """Steps that have been written out, of which the first Send to meet its `until` skips the rest."""
        now = self._now
        for position, step in enumerate(steps, 1):
            yield replace(step, skip=len(steps) - position) if isinstance(step, Send) else step
            self._now = now  # their waits are counted already

    def if_decided(self, batch: Send, steps: Iterable[Step]) -> Iterator[Step]:
        """A batch, and steps that are left out if none of its calls was answered or refused."""
        written = self.write_out(steps)
        now = self._now
        for step in (replace(batch, skip=len(written)), *written):
            yield step
            self._now = now  # their waits are counted already

    def exhaust(self, label: str = "exhaust", is_spent: bool = False) -> Iterator[Step]:
        """Use up the tightest limit, and meet a rejection."""
        limit = self.limit
        self.aim_at(limit)
        if is_spent:
            yield from self.until_refused(label, self.full + 1)
            return
        if (
            limit.algorithm == "sliding-log"
            and not self.plan.expect.concurrency
            and self.room() > self.full + 1
            and limit.overshoot < self.spare_rejections / 4
        ):
            yield self.burst(label, self.full + 1, rejections=limit.overshoot + 1)
            return
        yield from self.fill(label, limit.capacity)
        if (ahead := self.refills_in_a_round_trip(limit)) and ahead < self.spare_rejections / 4:
            yield self.burst(label, ahead, rejections=ahead)
        # A refill or a window's edge may have made room meanwhile.
        yield from self.until_refused("top-up", self.full + 1)

    def refills_in_a_round_trip(self, limit: Limit) -> int:
        """Requests that go one by one cannot use up a quota that refills this fast. 0 for any other limit."""
        refills = limit.requests / limit.per * (_SLOW_ROUND_TRIP + self.plan.provider.latency)
        is_smooth = limit.behaviour in ("token-bucket", "sliding-counter")
        return math.ceil(limit.capacity / 20 + 2 * refills) + 1 if is_smooth and refills > 0.4 else 0

    def wait_for_a_slot(self, since: str) -> Wait:
        return Wait(self.limit.policy.time_to_a_slot + self.margin + 2 * self.plan.expect.tick, since)

    @cached_property
    def _params(self) -> dict[str, Any]:
        return params_for(self.target, self.text)

    def _advance(self, likely: float, earliest: float) -> None:
        self._now = _Moment(self._now.likely + likely, self._now.earliest + earliest)

    def _wait(self, wait: Wait) -> None:
        since = self._marks.get((wait.since or "", wait.edge), self._now)
        self._now = _Moment(*(max(now, then + wait.seconds) for now, then in zip(self._now, since, strict=True)))

    def _account(self, send: Send, sent: int, decided: int, tokens: int) -> None:
        start = self._marks[send.label, "start"] = self._now
        round_trip = _ROUND_TRIP + send.provider_hold
        latency = self.plan.provider.latency
        if send.pace:
            self._advance(
                send.pace.over + round_trip + latency + 3 * _ROUND_TRIP, send.pace.over * (1 - 1 / send.count)
            )
        else:
            tightest = self.plan.expect.tightest
            self._advance(round_trip * sent + latency * min(sent, tightest.capacity if tightest else sent), 0.0)
        self._advance(send.waits, 0.0)
        self._marks[send.label, "end"] = self._now
        identities, number = send.identities[: send.count], len(send.identities[: send.count])
        shares = dict.fromkeys(identities, 0)
        for at, name in enumerate(identities):
            shares[name] += (decided + number - 1 - at) // number
        sessions = {
            name: share if send.own_links else int(name not in self._in_session) for name, share in shares.items()
        }
        self._in_session.update(identities)
        amounts: dict[tuple[int, str], float] = defaultdict(float)
        for at, quota in enumerate(self.quotas):
            cost, set_up_cost = quota.cost(tokens), quota.set_up_cost
            for name, share in shares.items():
                amounts[at, "" if quota.is_shared else name] += share * cost + sessions[name] * set_up_cost
        for key, amount in amounts.items():
            if self._used(key, start.earliest) + amount > self.quotas[key[0]].size * (1 + 1e-9):
                self.filled.add(key[0])
            self._spent[key].append((self._now.earliest, amount))
            self._totals[key] += amount
        self.uses.append(Use(start.likely, self.now, tuple(shares), amounts, send.count if send.pace else 1))

    def _next_in_turn(self, crew: tuple[str, ...]) -> tuple[str, ...]:
        first = self._turn % len(crew)
        return crew[first:] + crew[:first]

    def _used(self, key: tuple[int, str], now: float) -> float:
        spent = self._spent[key]
        while spent and spent[0][0] + self.quotas[key[0]].seconds <= now + 1e-9:
            self._totals[key] -= spent.popleft()[1]
        return self._totals[key]

    def _rooms(self, identities: tuple[str, ...], tokens: int) -> Iterator[tuple[tuple[int, str], int]]:
        """For each quota, how many requests can be sent in turn before it is met."""
        new = [name for name in identities if name not in self._in_session]
        for at, quota in enumerate(self.quotas):
            if at in self._aimed:
                continue
            for position, owner in enumerate([""] if quota.is_shared else self._next_in_turn(identities)):
                left = quota.size - self._used((at, owner), self._now.earliest)
                left -= quota.set_up_cost * (len(new) if quota.is_shared else owner in new)
                turns = max(0, quota.requests_in(left, tokens))
                yield (at, owner), turns if quota.is_shared else turns * len(identities) + position

    def _take_ids(self, count: int) -> int:
        first, self._counter.ids = self._counter.ids, self._counter.ids + count
        return first

    def _take_tags(self, count: int) -> int:
        first, self._counter.tags = self._counter.tags, self._counter.tags + count
        return first
