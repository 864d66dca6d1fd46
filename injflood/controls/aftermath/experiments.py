"""Break one request in each way that the meter can, and measure the declared controls again after each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from injflood.checks.view import Effects
from injflood.history import ANSWERED
from injflood.plan import Plan, Target
from injflood.schedule.draft import Draft, Turn, needs_meter
from injflood.schedule.faults import FAULTS, break_a_call, or_else_end, until_served
from injflood.schedule.pace import TOGETHER
from injflood.schedule.steps import Step, Wait
from injflood.schedule.writer import Writer

NAME = "aftermath"
STUCK, STORED, HELD = "aftermath.stuck", "aftermath.stored", "aftermath.held"
BEFORE, SERVED, RESEND, CROWD, SECOND_CROWD = "before", "served", "resend", "crowd", "second-crowd"
AT_ONCE = "resend-at-once"
NAMES = (NAME, *(f"{NAME}-{fault}" for fault in FAULTS))
EFFECTS = dict.fromkeys(NAMES, Effects(judges_resends=True, causes_errors=True))

_SECOND_CHANCE = 3.0
_SHORT_WINDOW = 10.0
_SPARE_IDENTITIES = 12


def drafts(plan: Plan, target: Target) -> Iterator[Draft]:
    expect = plan.expect
    measures_limit = bool(expect.limit) and (_has_time_for_the_limit(plan) or NAME in plan.run.chosen)
    if not (expect.limit or expect.replay or expect.concurrency or expect.budget):
        return
    # With only a limit to measure, it is an extra wherever it would make a complete run a whole window longer.
    is_needed = expect.replay or expect.concurrency or (measures_limit and _fits_one_quota(plan))
    settles = (STUCK, STORED, HELD) if is_needed else ()
    draft = partial(Draft, needs=needs_meter(plan), settles=settles, turn=Turn.FAULTS, alone=True)
    if _fits_one_quota(plan):
        yield draft(NAME, partial(_aftermath, list(FAULTS), measures_limit))
        return
    # Each can then take an identity that has its quota.
    for name, fault in zip((NAME, *NAMES[2:]), FAULTS, strict=True):
        yield draft(name, partial(_aftermath, [fault], measures_limit and name == NAME))


def _fits_one_quota(plan: Plan) -> bool:
    expect = plan.expect
    each = 2 + bool(expect.replay) + (expect.concurrency.requests if expect.concurrency else 0)
    return all(limit.capacity > each * len(FAULTS) + 1 or limit.memory <= _SHORT_WINDOW for limit in expect.limit)


def _waits_are_cheap(plan: Plan) -> bool:
    limit = plan.expect.tightest
    return bool(plan.hooks.advance_clock or (limit and limit.memory <= _SHORT_WINDOW))


def _has_time_for_the_limit(plan: Plan) -> bool:
    """It takes a whole quota, which must either be free on some identity or soon come back."""
    expect, limit = plan.expect, plan.expect.tightest
    assert limit
    longest = max([expect.memory, expect.replay.ttl if expect.replay else 0])
    has_spare = len(plan.identities) >= _SPARE_IDENTITIES and not any(each.is_shared for each in expect.limit)
    return plan.run.is_complete and (_waits_are_cheap(plan) or has_spare or limit.memory <= longest / 8)


def _aftermath(faults: Sequence[str], measures_limit: bool, write: Writer) -> Iterator[Step]:
    expect = write.plan.expect
    yield from until_served(write, BEFORE)
    for fault in faults:
        yield from write.make_room(2 + bool(expect.replay))
        yield from break_a_call(write, fault)
        if _entry_would_lapse(write):
            yield write.send(AT_ONCE, body=fault, rejections=1)
        # A success in between also keeps most breakers on provider failures from opening.
        yield from until_served(write, SERVED)
        if expect.replay:
            yield from _resend(write, fault)
        if expect.concurrency:
            yield from _fill_the_cap(write, expect.concurrency.requests)
    if measures_limit:
        yield from _measure_the_limit(write)


def _entry_would_lapse(write: Writer) -> bool:
    """Whether the store could forget the broken call while the resend waits for a slot. A replay needs none."""
    replay = write.plan.expect.replay
    return bool(replay and write.room() < 2 and write.plan.expect.memory > replay.ttl / 3)


def _resend(write: Writer, fault: str) -> Iterator[Step]:
    yield from write.make_room(1)
    resend = write.send(RESEND, body=fault, until=(ANSWERED, 1))
    second = replace(write.send(RESEND, until=resend.until, usual=0), first_tag=resend.first_tag, repeats=1.0)
    steps: list[Step] = [resend, Wait(_SECOND_CHANCE), write.send(SERVED, usual=0), second]
    yield from or_else_end(write, steps, SERVED)


def _fill_the_cap(write: Writer, size: int) -> Iterator[Step]:
    if size < 2 or size > min((limit.capacity for limit in write.plan.expect.limit), default=math.inf):
        return
    yield from write.make_room(size)
    yield Wait(write.margin)  # A place may be freed a moment after its reply.
    crowd = partial(write.send, count=size, pace=TOGETHER, provider_hold=write.plan.run.hold, until=(ANSWERED, size))
    # A half-open breaker may refuse a part of one crowd, but not of the next.
    yield from write.alternatives([crowd(CROWD), Wait(_SECOND_CHANCE), crowd(SECOND_CROWD, usual=0)])
    yield Wait(write.margin)


def _measure_the_limit(write: Writer) -> Iterator[Step]:
    """The limit's own checks judge these, since they read every request."""
    limit, left = write.limit, write.room()
    write.aim_at(limit)
    yield from write.fill("exhaust", min(left, limit.capacity))
    yield from write.until_refused("top-up", write.full + 1)
    if _waits_are_cheap(write.plan):  # Every slot must also come back.
        yield Wait(limit.memory + write.margin + 2 * write.plan.expect.tick)
        yield from write.exhaust()
