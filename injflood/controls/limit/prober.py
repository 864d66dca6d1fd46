"""The steps from which a limit's measurement is put together. They cause as few rejections as they can."""

import math
from collections.abc import Generator, Iterator
from typing import Any

from injflood.history import ANSWERED, REJECTED
from injflood.history.marks import OTHER_TOOL_STEP
from injflood.plan import Limit
from injflood.schedule.bodies import other_tool_params
from injflood.schedule.pace import TOGETHER
from injflood.schedule.steps import ListTools, Reconnect, Step, Wait
from injflood.schedule.writer import Writer

FILL, TOP_UP, CROWD, POLL = "exhaust", "top-up", "together", "poll"
MOST_TOGETHER = 400
_PESTERING = 24
"""A limiter that lets every twentieth request over the limit through shows it within this many."""
_KEPT_BACK = 4
_SMALL_CROWD, _LARGE_CROWD = 3, 8
"""How many requests of a crowd are over the limit."""


class Prober:
    def __init__(self, limit: Limit, write: Writer, fills: float = 1.0) -> None:
        """The measurement will be admitted about `fills` times the limit's count."""
        write.aim_at(limit)
        self.limit, self.write, self.crew = limit, write, write.crew_for(limit)
        self.is_complete = write.plan.run.is_complete
        self.tests_faults = self.is_complete and limit is not write.limit
        """The tightest limit has experiments of its own for a crowd and a reconnect. Others get them here."""
        set_up = next(quota.set_up_cost for quota in write.quotas if quota.limit is limit) * len(self.crew)
        self.sure = max(1, limit.capacity - set_up)
        """How many an idle limiter surely admits."""
        self.slack = limit.overshoot + 3 + limit.capacity // 30 + limit.capacity - self.sure
        """How many more than expected may be admitted, as requests get lost and limits may be approximate."""
        self.with_the_first = min(limit.overshoot, (self.sure - 1) // 2)
        """How many follow a window's first request at once. An overshoot could explain a rejection without them."""
        self.fill_seconds, self.filled_by = 0.0, FILL
        self.lasting_room = write.room(self.crew, lasting=limit.per / 2)
        """How many requests the crew can send before a longer limit could refuse one."""
        self._most_rejections = write.rejections + self.lasting_room - math.ceil(fills * limit.capacity) - 3
        self._pestered = 0

    @property
    def spare(self) -> float:
        """How many more rejections it can afford. They count towards a breaker, and may take slots of other limits."""
        return min(self.write.spare_rejections, self._most_rejections - self.write.rejections)

    @property
    def is_quick_to_fill(self) -> bool:
        """Whether the other limits let a whole quota through in about two thirds of the window."""
        rounds = ((seconds, self.limit.capacity // max(1, size)) for seconds, size in self._other_quotas())
        return all(1.1 * seconds * count < 0.7 * self.limit.per for seconds, count in rounds)

    @property
    def shares_with_other_tool(self) -> bool:
        return self.is_complete and bool(self.write.target.other_tool) and "tool" not in self.limit.scope

    def list_tools(self) -> Iterator[Step]:
        """Under counts = "all" a cache may answer it, so that it would only blur the count."""
        if self.is_complete and all(limit.counts != "all" for limit in self.write.plan.expect.limit):
            rounding = 2 if self.limit.algorithm == "sliding-counter" else 0  # A counter's rounding could hide one.
            yield from [ListTools(self.crew[0])] * (1 + self.limit.overshoot + rounding)

    def fill(self, label: str, count: int, **options: Any) -> Iterator[Step]:
        if self.is_complete and "session" not in self.limit.scope:
            options["replicas"] = tuple(range(len(self.write.target.urls)))
        start = self.write.now
        yield from self.write.fill(label, count, self.crew, **options)
        self.fill_seconds = max(self.fill_seconds, self.write.now - start)

    def fill_until_refused(self, count: int, most_over: int = _LARGE_CROWD) -> Iterator[Step]:
        """`count` more use the quota up."""
        had_crowd = yield from self._fill_to_the_brim(count, most_over)
        if not had_crowd or self.limit.may_follow_clock or (self.spare > 2 and not self.limit.rejections_charged):
            yield from self.use_up()

    def fill_again(self, count: int) -> Iterator[Step]:
        """Between two edges, since one of them may have made room for the whole of the first crowd."""
        if self.spare > 3 * _SMALL_CROWD:
            yield from self._fill_to_the_brim(count, _SMALL_CROWD)
        else:
            yield from self.fill(FILL, count)

    def _fill_to_the_brim(self, count: int, most_over: int) -> Generator[Step, None, bool]:
        """Where it tests for faults, the last of them come in a crowd that is too large. Returns whether they did."""
        write, crew, crowd = self.write, self.crew, self._largest_crowd
        over = min(1 if self.limit.rejections_charged else most_over, max(1, self.spare / 4))
        if self.limit.overshoot + over < write.spare_rejections / 2:
            over += self.limit.overshoot
        over = int(min(crowd - 1, over))
        if not self.tests_faults or write.attempt or over < 1 or count < 1:
            yield from self.fill(FILL, count)
            return False
        inside, start = min(count, crowd - over), write.now
        yield from self.fill(FILL, count - inside)
        yield from write.make_room(inside + over + len(crew), crew)
        self.filled_by, self._pestered = CROWD, over
        self.fill_seconds = max(self.fill_seconds, write.now - start)
        yield self._crowd(inside, over)
        return True

    def crowd_the_next_token(self) -> Iterator[Step]:
        """A bucket that is slow to fill may have had room for the whole of the first crowd."""
        over = min(_SMALL_CROWD, self._largest_crowd - 1)
        if self.tests_faults and over > 0 and self.spare > 2 * over:
            yield from self.write.make_room(2 * _SMALL_CROWD + len(self.crew), self.crew)
            yield from self.press(TOP_UP, 1, self.limit.capacity)
            yield Wait(self.limit.policy.time_to_a_slot)
            yield self._crowd(1, over)

    def use_up(self) -> Iterator[Step]:
        """After a fill, in which a refill or a window's edge may have made more room."""
        limit = self.limit
        if limit.behaviour == "token-bucket":
            share = min(0.9, self.fill_seconds / limit.memory)
            usual = most = math.ceil(limit.capacity * share / (1 - share))
        else:
            most = limit.capacity if limit.may_follow_clock else 0
            usual = most if self.fill_seconds > limit.per / 5 else 0
        yield from self.press(TOP_UP, usual, most)

    def press(
        self, label: str, usual: int = 0, most: int = 0, as_other_tool: bool = False, goes_on: bool = True
    ) -> Iterator[Step]:
        """Send until one is refused. A sound target first admits about `usual`, and never over `most`."""
        write, crew, cap = self.write, self.crew, self.write.plan.expect.concurrency
        options: dict[str, Any] = {}
        if as_other_tool and self.shares_with_other_tool:
            label, options["params"] = OTHER_TOOL_STEP, other_tool_params(write.target, write.text)
        ahead = write.refills_in_a_round_trip(self.limit)
        count = min(most, 2 * usual + 1) + self.limit.overshoot + ahead + 1
        is_too_slow = ahead or (usual + self.limit.overshoot) * write.round_trip > self.limit.per / 40
        if (
            is_too_slow
            and not self.limit.rejections_charged
            and count < self.spare / 3
            and count + len(crew) <= write.room(crew)
            and count <= (cap.requests if cap else math.inf)
        ):
            options |= {"pace": TOGETHER} if count <= MOST_TOGETHER else {}
            yield write.burst(label, count, identities=crew, rejections=count, **options)
        else:
            # Where a broken target stops admitting tells what is wrong with it.
            most = max(most, self.limit.capacity) if self.is_complete and goes_on else most
            yield from write.until_refused(label, most + self.slack + 1, crew, usual + 1, **options)

    def press_reconnected(self, label: str, usual: int = 0, most: int = 0) -> Iterator[Step]:
        yield from self.reconnect()
        yield from self.press(label, usual, most)

    def reconnect(self) -> Iterator[Step]:
        if self.tests_faults and "session" not in self.limit.scope:
            yield Reconnect(self.crew[0])

    def poll(self, gap: float, count: int) -> Iterator[Step]:
        """One request every `gap` seconds, until one is answered."""
        write, steps = self.write, list[Step]()
        for number in range(count):
            steps += write.write_out([Wait(gap, POLL if number else None, "start")])
            steps += write.write_out(write.make_room(1, self.crew))
            steps.append(write.send(POLL, identities=self.crew, until=(ANSWERED, 1), rejections=int(number > 0)))
        yield from write.alternatives(steps)

    def until_just_before_the_edge(self, gap: float) -> Wait:
        """After polls this far apart have found one edge. A window 10% too short would have ended by then."""
        per, tick = self.limit.per, self.write.plan.expect.tick
        return Wait(max(0.915 * per, min(0.905 * per + 2 * tick, 0.997 * per - gap)), POLL, "start")

    def serve_others(self, count: int) -> Iterator[Step]:
        """While the quota is spent, whoever has a quota of their own is served."""
        write, count = self.write, min(count + self.write.attempt + self.limit.overshoot, self.sure)
        if not self.is_complete:
            return
        if not self.limit.is_shared and len(write.identities) > 1:
            neighbour = write.identities[1:2]
            yield from write.fill("neighbour", min(count, max(1, write.room(neighbour) // 2)), neighbour)
        if "tool" in self.limit.scope and write.target.other_tool:
            if write.plan.expect.concurrency:  # A place under the cap may be freed a moment after its reply.
                yield Wait(min(write.margin + 0.02, self.limit.per / 50))
            yield from self.fill(OTHER_TOOL_STEP, count, params=other_tool_params(write.target, write.text))

    def pester(self) -> Iterator[Step]:
        write, count = self.write, _PESTERING - self._pestered
        is_needed = self.tests_faults or (self.is_complete and self._may_leak_unseen and self.spare > 2 * count)
        if not is_needed or write.attempt or count <= 0 or write.spare_rejections <= count + _KEPT_BACK:
            return
        yield from self.press("pester")
        while count > 0:
            yield from write.make_room(2, self.crew)
            room = max(1, write.room(self.crew))
            due = min(count, max(1, room // 2))
            most = min(room, due + self.limit.capacity)
            yield write.send("pester", most, identities=self.crew, until=(REJECTED, due), usual=due, rejections=due)
            count -= due

    def renew_session(self) -> Iterator[Step]:
        if self.is_complete and "session" in self.limit.scope:
            if self.write.spare_rejections > 0:
                yield from self.press(TOP_UP, 0, self.limit.capacity)
            yield Reconnect(self.crew[0])
            yield from self.fill("new-session", self.sure)

    def _crowd(self, inside: int, over: int) -> Step:
        """The provider holds them, so that a limiter which counts a request only when it ends admits them all."""
        hold = min(self.write.plan.run.hold, self.limit.memory / 20)
        return self.write.send(
            CROWD, inside + over, identities=self.crew, pace=TOGETHER, provider_hold=hold, rejections=over
        )

    @property
    def _largest_crowd(self) -> int:
        cap = self.write.plan.expect.concurrency
        # One slot of each other quota stays free, so that it cannot explain a rejection.
        rooms = [size - max(1, min(len(self.crew), size // 2)) for _, size in self._other_quotas()]
        return min([MOST_TOGETHER, *rooms, *([cap.requests] if cap else [])])

    @property
    def _may_leak_unseen(self) -> bool:
        """Whether another limit, the cap or a window's edge may explain what the flood shows of the tightest limit."""
        expect = self.write.plan.expect
        has_edges = self.limit.behaviour == "fixed-window" and not expect.breaker
        others = (other for other in expect.limit if other is not self.limit)
        return has_edges or bool(expect.concurrency) or any(other.is_shared for other in others)

    def _other_quotas(self) -> Iterator[tuple[float, int]]:
        """How long each takes to come back, and how many requests of the crew it holds."""
        for quota in self.write.quotas:
            if quota.limit is not self.limit:
                yield quota.seconds, quota.requests_in(quota.size) * (1 if quota.is_shared else len(self.crew))
