"""Experiments on the decision store. The flood is the main one."""

import math
from collections.abc import Iterator
from dataclasses import replace

from injflood.checks.view import Effects
from injflood.controls.flood import FLOOD, flood_size, glance_times
from injflood.history import ANSWERED, REJECTED
from injflood.plan import Limit, Plan, Target, format_duration
from injflood.schedule.bodies import different_requests, same_requests
from injflood.schedule.draft import Draft, needs_meter, needs_slots, unless
from injflood.schedule.pace import TOGETHER
from injflood.schedule.steps import Reconnect, Send, Step, Wait
from injflood.schedule.writer import Writer

REPLAY_RECONNECT = "replay-reconnect"
TENANTS = "tenants"
SAME_REQUEST = "same-request"
DIFFERENT_REQUEST = "different-request"
STAMPEDE = "stampede"
PROVIDER_ERROR = "provider-error"
TTL = "ttl"
TTL_GLANCE = "ttl-glance"
STORED_REJECTION = "stored-rejection"
EFFECTS = {
    **dict.fromkeys(
        (REPLAY_RECONNECT, TENANTS, SAME_REQUEST, STAMPEDE, TTL, TTL_GLANCE, STORED_REJECTION),
        Effects(judges_resends=True),
    ),
    PROVIDER_ERROR: Effects(judges_resends=True, causes_errors=True),
}

KEY = "expect.replay."
WHOLE_SECOND = 1.0
"""Many stores count whole seconds, so an entry may outlast its lifetime by this much."""
_HERD = 10
_OVER_THE_QUEUE = 3
_MOST_LOOKS = 120


def drafts(plan: Plan, target: Target) -> Iterator[Draft]:
    replay, limit = plan.expect.replay, plan.expect.tightest
    assert replay
    meter = needs_meter(plan)
    _, duplicates, seconds = flood_size(plan)
    can_set_up = all(each.counts == "calls" for each in plan.expect.limit)
    outlives_flood = duplicates > 1 and replay.ttl > 30 + 3 * seconds and can_set_up
    follows = (FLOOD, _resend_reconnected) if outlives_flood else None
    yield Draft(REPLAY_RECONNECT, _replay_reconnect, meter, settles=("replay.survives-reconnect",), follows=follows)
    yield Draft(TENANTS, _tenants, meter, settles=("replay.tenants", KEY + "scope"), needs_neighbour=True)
    yield Draft(SAME_REQUEST, _same_request, meter, settles=("replay.same-request",))
    yield Draft(DIFFERENT_REQUEST, _different_request, meter, settles=("replay.different-request",))
    yield Draft(STAMPEDE, _stampede, meter or needs_slots(plan, 2), settles=("replay.stampede",))
    yield Draft(PROVIDER_ERROR, _provider_error, meter, settles=("replay.errors",))
    yield Draft(TTL, _ttl, meter, settles=("replay.ttl", KEY + "ttl"), lends_identity=True)
    if duplicates > 1 and glance_times(plan, replay.ttl):
        yield Draft(TTL_GLANCE, None, meter, follows=(FLOOD, _glance), is_glance=True)
    if limit:
        wait = 2 * plan.run.margin + 2 if _frees_on_time(limit) else limit.policy.time_to_a_slot + 3 * plan.run.margin
        wait += limit.policy.wait_at(limit.queue) if isinstance(limit.queue, int) and limit.queue else 0.0
        if _frees_at_an_edge(limit):
            wait = min(wait, max(2 * limit.per / _MOST_LOOKS, 4 * plan.run.margin + 2))
        needs = unless(replay.rejections is not None, "expect.replay.rejections = true or false")
        settles = () if needs else ("replay.rejections", KEY + "rejections")
        needs = needs or unless(limit.queue != "unbounded", "a limit that rejects: this one only queues")
        needs = needs or unless(replay.ttl > wait, f"a ttl over {format_duration(wait)}, to outlast the window")
        yield Draft(STORED_REJECTION, _stored_rejection, needs, settles=settles)


def _frees_on_time(limit: Limit) -> bool:
    """Whether a slot comes back a set time after the first request, so that we know when."""
    is_anchored = (limit.algorithm, limit.align) == ("fixed-window", "first-request")
    is_timed = is_anchored or limit.algorithm == "sliding-log" or limit.behaviour == "token-bucket"
    return is_timed and not (limit.rejections_charged or limit.queue)


def _frees_at_an_edge(limit: Limit) -> bool:
    """Whether several slots come back at once, at a moment that we can only find by asking."""
    return limit.behaviour == "fixed-window" and limit.requests > 1 and not (limit.queue or _frees_on_time(limit))


def _replay_reconnect(write: Writer) -> Iterator[Step]:
    yield write.send("original", body="duplicate")
    yield from _resend_reconnected(write)


def _resend_reconnected(write: Writer) -> Iterator[Step]:
    yield write.send("still-stored", body="duplicate")
    yield Reconnect(write.identities[0])
    replicas = tuple(range(len(write.target.urls)))
    yield write.send("reconnected", len(replicas), body="duplicate", replicas=replicas)


def _tenants(write: Writer) -> Iterator[Step]:
    yield write.send("original", body="shared")
    yield write.send("neighbour", body="shared", neighbour=True)


def _same_request(write: Writer) -> Iterator[Step]:
    yield write.send("original", body="same")
    for label, params in same_requests(write.target, write.text).items():
        yield write.send(label, body="same", params=params)


def _different_request(write: Writer) -> Iterator[Step]:
    for label, params in different_requests(write.target, write.text).items():
        yield write.send(label, body="varied", params=params, rejections=int(write.room() < 1))


def _stampede(write: Writer) -> Iterator[Step]:
    cap = write.plan.expect.concurrency
    count = min(_HERD, max(2, cap.requests)) if cap else _HERD
    yield write.send(
        "together", count, body="herd", pace=TOGETHER, provider_hold=2 * write.plan.run.hold, spare_slots=1
    )


def _provider_error(write: Writer) -> Iterator[Step]:
    yield write.send("failing", body="failed", provider_status=500, rejections=1)  # its error may look like one
    replay = write.plan.expect.replay
    if write.plan.run.is_complete and replay and write.plan.expect.memory < replay.ttl / 2:
        yield from write.make_room(1)
    elif write.plan.run.is_complete and replay and write.plan.expect.limit and write.room() < 1:
        yield from [write.wait_for_a_slot("failing")] if write.limit.policy.time_to_a_slot < replay.ttl / 2 else []
    resend = write.send("resend", body="failed", rejections=int(write.room() < 1), until=(ANSWERED, 1))
    # A breaker that the failure has opened gives the same error too, but then a new request also gets it.
    yield from write.alternatives([resend, write.send("another", usual=0)])


def _ttl(write: Writer) -> Iterator[Step]:
    replay, tick = write.plan.expect.replay, write.plan.expect.tick
    assert replay
    # A body for each probe, since a store may renew an entry each time it is read.
    past_rounding = replay.ttl + WHOLE_SECOND + write.margin
    probes = [
        ("to-keep", "early", 0.92 * replay.ttl),
        ("to-expire", "late", max(1.03 * replay.ttl, past_rounding) + 2 * tick),
    ]
    if past_rounding > 1.06 * replay.ttl:
        probes.insert(1, ("to-measure", "soon-after", 1.03 * replay.ttl + 2 * tick))
    if write.room() < len(probes):  # waiting for room would make the probes late, so they go one after another
        for original, label, age in probes:
            yield from write.make_room(1)
            yield write.send(original, body=original)
            yield Wait(age, original)
            yield write.send(label, body=original, rejections=int(write.room() < 1))
        return
    for original, _, _ in probes:
        yield write.send(original, body=original)
    if not write.plan.run.is_complete:  # a slow machine may get the next probe out too late
        yield Wait(0.7 * replay.ttl, "to-keep", "start")
        yield write.send("early", body="to-keep", usual=0)
    for original, label, age in probes:
        yield Wait(age, original)
        yield write.send(label, body=original, rejections=int(write.room() < 1))


def _glance(write: Writer) -> Iterator[Step]:
    """A run that cannot wait out the lifetime still sees whether entries expire far too soon."""
    replay = write.plan.expect.replay
    assert replay
    yield Wait(glance_times(write.plan, replay.ttl)[-1], "first", "start")
    yield write.send("early", body="duplicate")


def _stored_rejection(write: Writer) -> Iterator[Step]:
    limit, replay = write.limit, write.plan.expect.replay
    assert replay
    write.aim_at(limit)
    yield from write.fill("exhaust", limit.capacity)
    if isinstance(limit.queue, int) and limit.queue:
        count, seconds = limit.queue + limit.overshoot + _OVER_THE_QUEUE, limit.policy.wait_at(limit.queue)
        yield (overflow := write.burst("refused", count, rejections=count - limit.queue, waits=seconds))
        yield write.wait_for_a_slot("refused")
        yield write.again("resend", overflow)
        return
    # The rejection must still be in the store when the limiter has room again.
    slot = limit.policy.time_to_a_slot
    is_short = _frees_on_time(limit) and replay.ttl < slot + 3 * write.margin + 2
    if is_short:
        yield Wait(slot - min(replay.ttl, slot) / 2, "exhaust", "start")
    # A refill or a window's edge may admit some before one is refused.
    steps = list(write.until_refused("refused", 2 * write.refills_in_a_round_trip(limit) + write.full + 1))
    yield from steps
    refused = next(step for step in steps if isinstance(step, Send))
    if _frees_at_an_edge(limit) and replay.ttl <= slot + 3 * write.margin:
        yield from _resend_after_the_edge(write, refused, replay.ttl / 2)
        return
    yield write.wait_for_a_slot("exhaust" if is_short else "refused")
    yield write.again("resend", refused)


def _resend_after_the_edge(write: Writer, last: Send, gap: float) -> Iterator[Step]:
    """A new request after each gap. Once one is admitted, the one before it is sent again."""
    for look in range(math.ceil((write.limit.per + write.margin) / gap)):
        yield Wait(gap, last.label, "start")
        new = write.send("refused" if look % 2 else "refused-later", until=(REJECTED, 1), rejections=1)
        yield replace(new, skip=1)
        yield write.again("resend", last)
        last = new
