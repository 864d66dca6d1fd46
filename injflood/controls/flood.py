"""The traffic that several controls are judged on: the headline flood, many identities at once, and the soak."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from injflood.checks import limiters
from injflood.checks.view import View
from injflood.controls.control import Control
from injflood.history import ANSWERED, Record
from injflood.plan import Plan, Target
from injflood.schedule.draft import Draft, Turn
from injflood.schedule.pace import Pace
from injflood.schedule.queues import overflow
from injflood.schedule.steps import Step, Wait
from injflood.schedule.writer import WORTH_WAITING, Writer

FLOOD, SECOND_LOOK, EVERY_IDENTITY, SOAK = "flood", "second-look", "every-identity", "soak"
_TOTAL = 500
_DUPLICATE_SHARE = 0.4
_SECONDS = 5.0
_TRIP_SECONDS = 7.0
_LONGEST_GLANCE = 45.0
_MANY_IDENTITIES = 100
_TENANTS_RATE = 500.0


def _experiments(plan: Plan, target: Target) -> Iterator[Draft]:
    replays = ("replay.before-limiter", "replay.no-slot", "replay.no-provider-call", "replay.same-answer")
    timed = [bound for bound in plan.expect.latency.bounds if bound.kind != "neighbour"] if plan.expect.latency else []
    settles = (
        *(replays if plan.expect.replay else ()),
        *(name for bound in timed for name in (bound.check, bound.key)),
    )
    yield Draft(FLOOD, _flood, core=True, settles=settles, turn=Turn.OPENING)
    if doubts := _doubtful_counts(plan):
        yield Draft(SECOND_LOOK, None, core=True, follows=(FLOOD, _second_look), only_if=doubts)
    names = tuple(identity.name for identity in plan.identities)
    limit = plan.expect.tightest
    if limit and not limit.is_shared and len(names) >= _MANY_IDENTITIES:
        yield Draft(EVERY_IDENTITY, _every_identity, core=True, alone=True, identities=names)
    if plan.soak:
        yield Draft(SOAK, _soak, core=True, alone=True, identities=names[: plan.soak.identities])


def flood_size(plan: Plan) -> tuple[int, int, float]:
    """The total, how many of them are byte-identical, and the seconds that they take."""
    flood, limit = plan.flood, plan.expect.tightest
    duplicates = flood.duplicates
    if duplicates is None:
        duplicates = _DUPLICATE_SHARE if plan.expect.replay else 0
    if isinstance(duplicates, float):
        duplicates = round(duplicates * (flood.total or _TOTAL))
    total = flood.total or max(_TOTAL, duplicates + (2 * (limit.capacity + limit.overshoot) if limit else 0))
    seconds = min(_SECONDS, limit.memory / 2) if limit else _SECONDS
    return total, duplicates, total / flood.rate if flood.rate else flood.over or seconds


def glance_seconds(plan: Plan, duration: float) -> float:
    """How long a quick run waits for one look at something that lasts longer than the run, or 0 if it does not."""
    # It must not grow with run.within, or the time that is advised for another experiment would go to the look.
    spare = min(plan.run.within, _LONGEST_GLANCE) - flood_size(plan)[2] - _TRIP_SECONDS
    seconds = spare / 2 if plan.expect.breaker else spare
    is_quick = not (plan.run.complete or plan.run.chosen)
    return (
        seconds
        if is_quick
        and seconds > flood_size(plan)[2]
        and 1.2 * duration > plan.run.within
        and seconds + flood_size(plan)[2] < 0.9 * duration
        else 0.0
    )


def glance_times(plan: Plan, duration: float) -> list[float]:
    """Two moments after the flood's start, of which the second is the last that there is time for."""
    seconds, flood = glance_seconds(plan, duration), flood_size(plan)[2]
    return [(flood + seconds) / 2 + flood / 2, flood + seconds] if seconds else []


def _flood(write: Writer) -> Iterator[Step]:
    total, duplicates, seconds = flood_size(write.plan)
    copies = max(duplicates - 1, 0)
    distinct = total - 1 - copies
    # Most copies come early, where they would eat the slots. The rest come once the quota is spent,
    # and before a breaker can have opened.
    late = min(copies, max(1, copies // 10))
    filling = distinct
    if write.plan.expect.limit:
        filling = int(min(distinct, write.full - 1, write.limit.capacity - 1 + write.spare_rejections))
    more = 0
    if write.plan.expect.limit:
        write.aim_at(write.limit)
        if write.attempt and copies and write.limit.may_follow_clock:
            more = max(0, write.full + 1 - copies)  # With fewer, a window's edge could have made room for them all.
    yield write.send("first", body="duplicate", must_be_answered=True)
    for label, count, body in (
        ("duplicates", copies - late, "duplicate"),
        ("fill", filling, ""),
        ("late-duplicates", late + more, "duplicate"),
        ("overflow", distinct - filling, ""),
    ):
        options: dict[str, Any] = {}
        if label == "overflow" and count and write.plan.expect.limit and write.limit.queue:
            count, options = overflow(write, count)
            distinct = int(max(0, filling + count - write.limit.policy.queue))
        if count:
            yield write.send(label, count, body=body, pace=Pace(seconds * count / total), **options)
    if write.plan.expect.limit:
        write.rejections = max(0, distinct + 1 - write.limit.capacity)
        write.surely_rejected = _fewest_rejections(write.plan)
    if (breaker := write.plan.expect.breaker) and write.rejections >= breaker.after:
        write.opened_at = write.now
        is_in_a_row = write.limit.policy.time_to_a_slot > 2 * seconds or breaker.consecutive is False
        write.surely_opens = is_in_a_row and write.surely_rejected >= breaker.after and breaker.cooldown > 2 * seconds


def _fewest_rejections(plan: Plan) -> int:
    """Even if the flood takes twice as long as planned."""
    limit = plan.expect.tightest
    if not limit or limit.queue:
        return 0
    total, duplicates, over = flood_size(plan)
    admitted = (limit.capacity + limit.overshoot) * (2 + math.ceil(2 * over / limit.per))
    return max(0, total - max(duplicates - 1, 0) - admitted)


def _doubtful_counts(plan: Plan) -> tuple[range, ...]:
    """The numbers of distinct answers in the flood that may have an innocent cause, and so need a second look."""
    limit = plan.expect.tightest
    if not limit or limit.queue or plan.hooks.reset or plan.run.is_complete:
        return ()
    doubts = []
    is_waited_out = plan.expect.memory <= WORTH_WAITING or plan.first_wait >= limit.memory
    if not (plan.starts_fresh(plan.identities[0].name) or is_waited_out):
        # Earlier traffic may have taken slots. Set-up requests blur the window even if it looks full.
        total, duplicates, seconds = flood_size(plan)
        refill = int(0.95 * seconds * limit.requests / limit.per) if limit.behaviour == "token-bucket" else 0
        due = limit.capacity + refill + (limit.counts != "calls")
        doubts.append(range(1, min(due, total - max(duplicates - 1, 0))))
    if limit.may_follow_clock:  # an edge may have fallen after the first request
        doubts.append(range(limit.capacity + limit.overshoot + 1, 2 * (limit.capacity + limit.overshoot) + 1))
    return tuple(doubts)


def _second_look(write: Writer) -> Iterator[Step]:
    yield Wait(write.limit.memory + write.margin)
    if write.plan.expect.replay:
        yield write.send("duplicates", 4, body="duplicate")
    yield from write.exhaust()


def _every_identity(write: Writer) -> Iterator[Step]:
    each = write.full + 1
    count = each * len(write.identities)
    rate = max(write.plan.flood.rate or _TENANTS_RATE, 4 * each / write.limit.memory)
    yield write.send(
        "each", count, identities=write.identities, in_turn=False, run_length=each, pace=Pace(count / rate)
    )


def _soak(write: Writer) -> Iterator[Step]:
    soak = write.plan.soak
    assert soak
    seconds = soak.duration / len(soak.shapes)
    for shape in soak.shapes:
        yield write.send(
            shape,
            max(1, round(seconds * soak.rate)),
            identities=write.identities,
            in_turn=False,
            repeats=min(soak.duplicates, 0.99) if write.plan.expect.replay else 0.0,
            replicas=tuple(range(len(write.target.urls))),
            pace=Pace(seconds, shape, write.plan.run.seed),
        )


def expected_counts(view: View) -> dict[str, tuple[int, int]]:
    """The least and the most of each figure, for the requests that were sent in the time that they took."""
    calls, expect = view.of(FLOOD), view.plan.expect
    if not calls:
        return {}
    sent = len(calls)
    span = max(map(view.latest, calls)) - view.earliest(calls[0]) + 2 * expect.tick
    copies = sent - len({call.tag for call in calls}) if expect.replay else 0
    replays = (copies if expect.replay and span < expect.replay.ttl else 0, copies)
    fewest, most = sent - copies, sent - replays[0]
    for limit in expect.limit:
        low, high = limiters.admissions(limit.policy, sent, span)
        surely, maybe = _set_up_slots(view, calls, limit.counts, limit.memory)
        fewest, most = min(fewest, max(0, low - maybe)), min(most, high - (surely if span < limit.per else 0))
    if expect.concurrency or expect.budgets:
        fewest = min(fewest, 1)
    figures = {
        "sent": (sent + sum(record.experiment == FLOOD for record in view.unsent),) * 2,
        "answered": (fewest + replays[0], min(sent, most + replays[1])),
        "replayed": replays,
        "provider_calls": (fewest * view.call_pattern.fewest, most * view.call_pattern.most),
        "rejected": (max(0, sent - most - replays[1]), sent - fewest - replays[0]),
    }
    expected = {name: (low, high) for name, (low, high) in figures.items()}
    if expect.breaker and view.plan.refusal.tells_breaker_apart:
        # Past the threshold the breaker answers in the limiter's place, but for requests already under way.
        low, high = (max(0, rejected - expect.breaker.after) for rejected in expected["rejected"])
        expected["breaker_open"] = (
            max(0, low - _most_under_way(calls) + 1) if span < expect.breaker.cooldown else 0,
            high,
        )
    return expected


def _most_under_way(calls: list[Record]) -> int:
    edges = sorted([(call.sent, 1) for call in calls] + [(call.done, -1) for call in calls])
    return max(accumulate(step for _, step in edges))


def _set_up_slots(view: View, calls: list[Record], counts: str | list[str], memory: float) -> tuple[int, int]:
    """How many slots set-up requests surely took, and may have taken, while the flood ran."""
    cleared = max((hook.end for hook in view.resets(calls[0].identity) if hook.end < calls[0].done), default=-1.0)
    charged = [
        setup
        for setup in view.setups
        if (counts == "all" or setup.method in counts)
        and setup.identity == calls[0].identity
        and max(cleared, calls[0].sent - memory) < setup.done <= calls[-1].done
    ]
    sure = [
        setup
        for setup in charged
        if setup.outcome == ANSWERED and setup.method == "initialize" and setup.sent > calls[-1].done - memory
    ]
    return len(sure), len(charged)


CONTROL = Control(FLOOD, _experiments)
