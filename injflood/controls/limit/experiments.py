"""Experiments on the rate limits. recovery.py has the one that measures each limit."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from injflood.checks.view import Effects
from injflood.controls.flood import FLOOD, flood_size, glance_times
from injflood.controls.limit import recovery
from injflood.controls.limit.keys import COUNT_KEYS, key_of, measured_keys, more_room_needed
from injflood.controls.limit.prober import MOST_TOGETHER
from injflood.history import REJECTED
from injflood.history.marks import OTHER_TOOL_STEP
from injflood.plan import Limit, Plan, Target
from injflood.schedule.bodies import other_tool_params
from injflood.schedule.draft import Draft, Turn, unless
from injflood.schedule.pace import TOGETHER, Pace
from injflood.schedule.steps import Hook, ObeyHint, Reconnect, Step, Wait
from injflood.schedule.writer import Counter, TooLongError, Writer

RECONNECT = "reconnect"
NEIGHBOUR = "neighbour"
BOUNDARY = "boundary"
OTHER_TOOL = "other-tool"
LONG_LIMIT = "long-limit"
RECOVERY = "recovery"
RETRY_HINT = "retry-hint"
RACE = "race"
SPREAD = "spread"
WINDOW_EDGE = "window-edge"
SUSTAIN = "sustain"
OUTAGE = "outage"
GLANCE = "window-glance"
TOP_UP_ALL = "global-glance"
EFFECTS = {
    SPREAD: Effects(step_with_new_sessions="spread"),
    OUTAGE: Effects(causes_errors=True, may_lose_state=True),
}

_MOST_ONE_BY_ONE = 200
_FEWEST_LINKS, _MOST_LINKS = 10, 200
_LONG_WINDOW = 30.0
_OFF_THE_SECOND = 0.27
_PROBES = 3
_OTHER_REJECTIONS = 16


def name_for(experiment: str, plan: Plan, limit: Limit) -> str:
    """The name of an experiment that each limit has. The tightest limit's has no number."""
    others = [other for other in plan.expect.limit if other is not plan.expect.tightest]
    number = next((at for at, other in enumerate(others, 1) if other is limit), 0)
    if experiment == RECOVERY and number:
        return f"{LONG_LIMIT}-{number}" if len(others) > 1 else LONG_LIMIT
    return f"{experiment}-{number + 1}" if number else experiment


def what_hides_the_tightest(plan: Plan, target: Target) -> str:
    """A budget may run out before the tightest limit does. No experiment can then press that limit."""
    assert plan.expect.tightest
    return _what_keeps_from_reaching(plan, target, plan.expect.tightest)[0] if plan.expect.budgets else ""


def drafts(plan: Plan, target: Target) -> Iterator[Draft]:
    limit = plan.expect.tightest
    assert limit
    stays_spent = limit.algorithm == "sliding-log" and limit.per >= max(_LONG_WINDOW, 3 * flood_size(plan)[2])
    after_race = plan.run.is_complete and not stays_spent
    leader = FLOOD if stays_spent else RACE if after_race else ""
    by_session, cap = "session" in limit.scope, plan.expect.concurrency

    if not by_session:
        follows = (leader, _send_reconnected) if leader else None
        yield Draft(RECONNECT, _reconnect, settles=("limit.survives-reconnect",), follows=follows)
        follows = (FLOOD, _send_as_neighbour) if stays_spent else None
        yield Draft(NEIGHBOUR, _neighbour, follows=follows, needs_neighbour=True)
    yield Draft(BOUNDARY, _boundary)
    if "tool" in limit.scope:
        yield Draft(OTHER_TOOL, _other_tool, unless(target.other_tool, "target.other_tool"))
    for each in sorted(plan.expect.limit, key=lambda each: each is limit):
        yield from _drafts_for_each(plan, target, each)
    room = unless(not cap or cap.requests > 1, "a cap of 2 or more concurrent requests")
    yield Draft(RACE, race, room, settles=("limit.atomic",))
    if not by_session:
        yield Draft(SPREAD, _spread, settles=("limit.shared",), follows=(leader, _send_spread) if leader else None)
    # Elsewhere a fixed window gives much the same replies, and the sustained load shows the difference.
    if limit.algorithm == "sliding-log" and limit.requests > 1 and not (limit.overshoot or limit.rejections_charged):
        yield Draft(WINDOW_EDGE, _window_edge)
    yield Draft(SUSTAIN, _sustain)
    declared = [key_of(plan, each, "on_store_outage") for each in plan.expect.limit if each.on_store_outage]
    hooks = "expect.limit.on_store_outage, hooks.stop_store and hooks.start_store"
    needs = unless(declared and plan.hooks.stop_store, hooks.partition(", ")[2] if declared else hooks)
    settles = ("limit.store-outage", *declared) if declared else ()
    yield Draft(OUTAGE, _outage, needs, core=bool(declared), settles=settles, alone=True)
    if glance_times(plan, limit.memory):
        yield Draft(GLANCE, None, follows=(FLOOD, _glance), is_glance=True)


def _drafts_for_each(plan: Plan, target: Target, limit: Limit) -> Iterator[Draft]:
    name, is_tightest = name_for(RECOVERY, plan, limit), limit is plan.expect.tightest
    needs, crew = _what_keeps_from_reaching(plan, target, limit)
    if is_tightest or plan.run.is_complete:
        settles = (*measured_keys(plan, target, limit), "limit.too-many", "limit.too-few")
        settles += ("limit.recovers",) if is_tightest else ()
        yield Draft(name, partial(recovery.measure, limit), needs, more_room_needed(plan, limit), settles=settles)
    else:
        counts = tuple(key for key in measured_keys(plan, target, limit) if key.endswith(COUNT_KEYS))
        # One that takes many identities would hold the others up, so a quick run only glances at it in the end.
        yield Draft(name, partial(recovery.reach, limit), needs, core=not needs and crew == 1, settles=counts)
        if not needs and crew > 1 and not plan.run.chosen:
            names = tuple(identity.name for identity in plan.identities[: crew + 2])
            glance = name_for(TOP_UP_ALL, plan, limit)
            yield Draft(glance, _top_up_all, turn=Turn.LAST, identities=names, is_glance=True)
    if is_tightest or limit.retry_hint:
        yield Draft(
            name_for(RETRY_HINT, plan, limit),
            partial(_retry_hint, limit),
            needs or unless(limit.retry_hint, "expect.limit.retry_hint = true"),
            settles=("limit.retry-hint", key_of(plan, limit, "retry_hint")) if limit.retry_hint else (),
            follows=(name, partial(_obey_hint, limit)) if plan.run.is_complete else None,
        )


def _what_keeps_from_reaching(plan: Plan, target: Target, limit: Limit) -> tuple[str, int]:
    """What the plan lacks to use this limit up within its window, and how many identities that takes."""
    write = Writer(plan, target, tuple(identity.name for identity in plan.identities), Counter())
    write.aim_at(limit)
    crew = write.crew_for(limit)
    try:
        write.write_out(write.fill("", limit.capacity, crew))
    except TooLongError:
        return f"other limits that leave more room: {limit} would take too many rounds", len(crew)
    in_time = (0.8 if limit.behaviour == "token-bucket" else 0.92) * limit.per * limit.capacity / limit.requests
    if write.now < in_time or len(write.uses) == 1:
        return "", 1 if len(plan.identities) < 2 or _one_can_reach(plan, limit) else len(crew)
    if limit.is_shared and len(crew) == len(plan.identities):
        return f"more [[identity]]: these {len(crew)} cannot reach {limit} within their own limits", len(crew)
    return f"a way to reach {limit}: another limit or a budget always refuses first", len(crew)


def _one_can_reach(plan: Plan, limit: Limit) -> bool:
    rate = limit.requests / limit.per
    return all(other is limit or rate < 0.8 * other.requests / other.per for other in plan.expect.limit)


def _boundary(write: Writer) -> Iterator[Step]:
    if write.full > min(_MOST_ONE_BY_ONE, 50 * write.limit.memory):
        yield from write.exhaust()
    else:
        # A window's edge or a refill can let more pass, so go on until one is refused.
        write.aim_at(write.limit)
        yield write.send("one-by-one", 2 * write.full + 1, until=(REJECTED, 1), usual=write.full + 1, rejections=1)


def _rounds(limit: Limit) -> range:
    # The edge of a clock's window can spoil one round, but not two in a row.
    return range(2 if limit.may_follow_clock else 1)


def _reconnect(write: Writer) -> Iterator[Step]:
    if write.plan.expect.breaker and not write.plan.refusal.tells_breaker_apart:
        # Any rejection but the first may be the breaker's, so that one is kept for the new session.
        write.aim_at(write.limit)
        yield from write.fill("exhaust", write.limit.capacity)
        yield Wait(min(write.margin, write.limit.policy.time_to_a_slot / 20))  # A half-open one may still refuse.
    else:
        yield from write.exhaust()
    yield from _send_reconnected(write)


def _send_reconnected(write: Writer) -> Iterator[Step]:
    for _ in _rounds(write.limit):
        yield Reconnect(write.identities[0])
        yield from meet_refusal(write, "reconnected", _PROBES)


def meet_refusal(write: Writer, label: str, fewest: int, **options: Any) -> Iterator[Step]:
    """The quota is spent, but for what may have come back since. A new quota would admit all of these."""
    limit, ahead = write.limit, write.refills_in_a_round_trip(write.limit)
    if ahead and write.full + ahead < write.spare_rejections / 2:
        yield write.send(label, write.full + ahead, pace=TOGETHER, rejections=write.full + ahead, **options)
    elif limit.algorithm == "sliding-log" and limit.per >= _LONG_WINDOW and write.spare_rejections > 8 * fewest:
        yield from write.clear_the_cap(limit.memory / 50)
        yield write.burst(label, fewest, rejections=fewest, **options)
    else:
        yield from write.until_refused(label, write.full + 1 + fewest, **options)


def _neighbour_share(limit: Limit) -> int:
    # More than can be refilled meanwhile, and less than would fill a new window.
    return limit.capacity if limit.behaviour in ("token-bucket", "sliding-counter") else max(1, limit.capacity // 2)


def _neighbour(write: Writer) -> Iterator[Step]:
    for _ in _rounds(write.limit):
        yield from write.exhaust()
        yield from _send_as_neighbour(write)
    if write.limit.algorithm != "sliding-log":
        yield from write.exhaust("again", is_spent=True)


def _send_as_neighbour(write: Writer) -> Iterator[Step]:
    count = _neighbour_share(write.limit)
    yield write.burst("neighbour", count, neighbour=True, rejections=count if write.limit.is_shared else 0)


def _other_tool(write: Writer) -> Iterator[Step]:
    params = other_tool_params(write.target, write.text)
    for turn in _rounds(write.limit):
        yield from write.exhaust(is_spent=turn > 0)
        yield write.burst(OTHER_TOOL_STEP, _neighbour_share(write.limit), params=params)
    yield from write.exhaust("again", is_spent=True)


def _retry_hint(limit: Limit, write: Writer) -> Iterator[Step]:
    write.aim_at(limit)
    yield from write.fill("exhaust", limit.capacity, write.crew_for(limit))
    yield from _obey_hint(limit, write, limit.policy.time_to_a_slot)


def _obey_hint(limit: Limit, write: Writer, usual_wait: float | None = None) -> Iterator[Step]:
    crew, slot = write.crew_for(limit), limit.policy.time_to_a_slot
    yield from write.make_room(3, crew)
    if slot > _LONG_WINDOW:  # A round wait would hide a hint that is rounded down.
        yield Wait(_OFF_THE_SECOND)
    usual = limit.capacity if limit.behaviour == "fixed-window" and usual_wait is None else 0
    steps = write.write_out(write.until_refused("ask", limit.capacity + limit.overshoot + 1, crew, 1 + usual))
    crowd = write.refills_in_a_round_trip(limit) and limit.capacity + limit.overshoot + 1
    if 0 < crowd < min(MOST_TOGETHER, write.spare_rejections / 2, write.room(crew) - len(crew)):
        steps.append(write.send("ask", crowd, identities=crew, pace=TOGETHER, rejections=crowd))
    yield from write.alternatives(steps)
    if usual_wait is None:  # after its recovery, a sliding log's next slot is about to come back
        usual_wait = 0.07 * slot if limit.algorithm == "sliding-log" else min(slot, limit.per)
    yield ObeyHint(at_most=limit.memory + 1, margin=0.002, usual=usual_wait)
    yield write.send("obey", identities=crew)


def race(write: Writer) -> Iterator[Step]:
    yield from _release_a_crowd(write)
    if write.attempt and write.limit.may_follow_clock and write.spare_rejections > 1:
        # A window's edge can explain too many admissions in one crowd, but not in a second at another phase.
        yield Wait(write.limit.memory + 0.37 * write.limit.per)
        yield from _release_a_crowd(write)


def _release_a_crowd(write: Writer) -> Iterator[Step]:
    """A crowd of up to five times the free slots, as far as the breaker, the cap and the other limits allow."""
    plan, limit = write.plan, write.limit
    write.aim_at(limit)
    over = min(4 * write.full, max(1, write.spare_rejections / 2))
    slots = write.full if limit.overshoot < write.spare_rejections / 4 and not write.attempt % 2 else limit.capacity
    if plan.expect.breaker and (len(plan.identities) < 4 or plan.expect.breaker.scope == "global"):
        total, duplicates, _ = flood_size(plan)
        beside_flood = write.spare_rejections - (total - duplicates - limit.capacity) - _OTHER_REJECTIONS
        over = min(over, beside_flood) if beside_flood >= 2 else over
    if write.room() > slots + 2:  # A wait for another limit after the fill would give the slots back.
        over = min(over, write.room() - slots - 2)
    cap = plan.expect.concurrency.requests if plan.expect.concurrency else MOST_TOGETHER
    crowd = max(2, min(slots + int(over), MOST_TOGETHER, cap, write.room() - 1))
    # A target need not use its overshoot, and must still have a slot left for the crowd.
    inside = min(slots, max(crowd - int(over), crowd // 5, min(slots - limit.capacity + 1, crowd - 1)))
    began, rate = write.now, limit.requests / limit.per
    if write.attempt and plan.expect.breakers:  # A half-open breaker would refuse the crowd, so some go first.
        inside = max(1, min(inside, slots - _PROBES))
    yield from write.fill("exhaust", slots - inside)
    if limit.policy.is_smooth and (write.now - began) * rate > (crowd - inside) / 2 and write.spare_rejections > crowd:
        # So many came back meanwhile that the whole crowd might find room.
        yield from write.until_refused("top-up", write.full + 1, usual=math.ceil((write.now - began) * rate) + 1)
        yield Wait(inside / rate)
    yield from write.make_room(crowd + 1)
    hold = min(plan.run.hold, limit.memory / 4)
    yield write.send(
        "together", crowd, pace=TOGETHER, provider_hold=hold, rejections=crowd - inside + slots - limit.capacity
    )


def _spread(write: Writer) -> Iterator[Step]:
    yield from write.exhaust()
    yield from _send_spread(write)


def _send_spread(write: Writer) -> Iterator[Step]:
    """Each request has a connection and a session of its own, and each replica gets some."""
    replicas = tuple(range(len(write.target.urls)))
    links = max(_FEWEST_LINKS, len(replicas))
    limit = write.limit
    stays_spent = limit.algorithm == "sliding-log" and limit.per >= _LONG_WINDOW
    if stays_spent and write.spare_rejections > 8 * links:
        turns = [replicas]
    else:
        turns = [(replica,) for replica in replicas[1:] or replicas]
    for _ in _rounds(limit):
        for turn in turns:
            own_links = write.full <= _MOST_LINKS or len(turn) > 1
            yield from meet_refusal(write, "spread", links, replicas=turn, own_links=own_links)


def _window_edge(write: Writer) -> Iterator[Step]:
    # Wherever a fixed window's edge falls, it admits too many on one side of the second burst.
    write.aim_at(write.limit)
    yield write.send("anchor")
    yield Wait(write.limit.per / 2, "anchor", "start")
    yield write.burst("before", write.full, rejections=1)
    yield Wait(write.limit.per + min(write.margin, write.limit.per / 10), "anchor")
    yield write.burst("after", write.full, rejections=write.full - 1)


def _sustain(write: Writer) -> Iterator[Step]:
    seconds = 2.5 * write.limit.per
    count = math.ceil(3 * seconds * write.limit.requests / write.limit.per)
    yield from write.exhaust()
    admitted = 0 if write.limit.rejections_charged else write.limit.requests
    yield write.send("retrying", count, pace=Pace(seconds), rejections=count - admitted)


def _outage(write: Writer) -> Iterator[Step]:
    write.aim_at(write.limit)
    policy = next(limit.on_store_outage for limit in write.plan.expect.limit if limit.on_store_outage)
    count = write.full + 1 if policy == "open" else int(min(write.full + 1, max(1, write.spare_rejections / 2)))
    yield write.send("before")
    yield Hook("stop_store", undo="start_store")
    yield from write.fill("during", count)
    write.rejections += count if policy == "closed" else 0
    yield Hook("start_store")


def _glance(write: Writer) -> Iterator[Step]:
    """A run that cannot wait out the window still sees whether the quota comes back far too soon."""
    times = glance_times(write.plan, write.limit.memory)
    for moment in times if write.limit.may_follow_clock else times[-1:]:
        yield Wait(moment, "first", "start")
        yield write.send("early", write.full + 1, until=(REJECTED, 1), usual=1, rejections=1)


def _top_up_all(write: Writer) -> Iterator[Step]:
    for name in write.identities:
        yield write.send("top-up", write.full + 1, identities=(name,), until=(REJECTED, 1), usual=write.full // 2 + 1)
