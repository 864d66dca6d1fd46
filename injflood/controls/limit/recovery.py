"""The experiment that measures one limit: use it up, and see when and how its slots come back."""

import math
from collections.abc import Iterator

from injflood.controls.limit.prober import FILL, POLL, TOP_UP, Prober
from injflood.controls.limit.stepped import stepped_bucket
from injflood.plan import Limit
from injflood.schedule.pace import TOGETHER, Pace
from injflood.schedule.steps import Step, Wait
from injflood.schedule.writer import Writer

ANCHOR, EARLY, LATE = "anchor", "early", "late"
_EARLY, _LATE = 0.95, 1.05
"""Shares of the window, halfway between the declared length and an error of 10%."""
_POLLS, _FEWEST_POLLS = 20, 14
"""To a window. Any fewer could not place its edge well enough to show an error of 10%."""
_FEW_REJECTIONS = 8
_MOST_REFILLS = 12
_SHORT = 2.0


def measure(limit: Limit, write: Writer) -> Iterator[Step]:
    if write.attempt and limit.behaviour in ("fixed-window", "sliding-counter"):
        yield Wait(0.37 * write.attempt % 1 * limit.per)  # so that the clock's edges fall elsewhere than last time
    if limit.algorithm == "sliding-log":
        script, fills = _sliding_log, 1.5
    elif limit.behaviour == "token-bucket":
        script, fills = _bucket, 2.1
    elif limit.algorithm == "sliding-counter":
        script, fills = _sliding_counter, 2.5
    elif limit.behaviour == "stepped-bucket":
        script, fills = stepped_bucket, 3.5
    elif limit.align == "first-request":
        script, fills = _anchored_window, 2.0
    else:
        script, fills = _polled_window if write.spare_rejections >= _POLLS + _FEW_REJECTIONS else _sampled_window, 2.0
    probe = Prober(limit, write, fills)
    if script is not _bucket:
        yield from probe.list_tools()
    yield from script(probe)
    yield from probe.pester()
    yield from probe.renew_session()


def reach(limit: Limit, write: Writer) -> Iterator[Step]:
    """Only use it up, which shows its count and takes less than a window."""
    probe = Prober(limit, write)
    yield from probe.fill(FILL, probe.sure)
    yield from probe.use_up()


def _after_anchor(seconds: float) -> Wait:
    return Wait(seconds, ANCHOR, "start")


def _sliding_log(probe: Prober) -> Iterator[Step]:
    """The first few requests go apart from the rest, so that only their slots come back a window later."""
    limit, write, per = probe.limit, probe.write, probe.limit.per
    is_charged, is_thrifty = limit.rejections_charged, probe.spare < _FEW_REJECTIONS
    is_tiny = is_charged and limit.capacity < _FEW_REJECTIONS
    first = probe.sure if is_tiny else max(1, min(probe.sure // 2, 10 + limit.overshoot, write.room(probe.crew)))
    rest, rejected_before = probe.sure - first, write.rejections
    yield from probe.fill(ANCHOR, first, pace=Pace(min(per / 200, first / 100)))
    if rest and probe.is_quick_to_fill:
        yield _after_anchor(0.2 * per)
    if is_tiny or probe.tests_faults or not is_thrifty:
        # If the rejections are charged after all, some of the first slots still come back, which names that fault.
        yield from probe.fill_until_refused(rest, max(1, first - 4))
    else:
        yield from probe.fill(FILL, rest)
    if write.attempt and limit.overshoot and not is_charged and probe.spare > limit.overshoot + _FEW_REJECTIONS:
        # Fewer rejections than the overshoot could all be charged unseen.
        yield from write.make_room(limit.overshoot, probe.crew)
        yield write.burst(TOP_UP, limit.overshoot, identities=probe.crew, rejections=limit.overshoot)
    yield from probe.serve_others(1)
    if not (probe.is_complete or is_charged or is_thrifty):
        yield _after_anchor(0.75 * per)  # a slow machine may get the next probe out too late
        yield from probe.press(EARLY)
    yield _after_anchor(_EARLY * per)
    yield from probe.press(EARLY, 0, 0 if is_charged else first, as_other_tool=True)
    yield Wait(_LATE * per, EARLY if is_tiny and limit.capacity == 1 else ANCHOR, "start")
    yield from probe.fill(LATE, max(1, first - (write.rejections - rejected_before) * is_charged))
    if not is_tiny:
        yield _after_anchor(1.14 * per)
    returned = 0 if probe.is_quick_to_fill else min(limit.capacity, write.room(probe.crew))
    yield from probe.press_reconnected(LATE, returned, max(first, returned))
    if rest and probe.is_complete and not is_charged and (first < 4 or per <= 30 or write.attempt):
        # So few or so quick could be a sliding counter's doing, but that would not free all the others at once.
        yield Wait(1.02 * per, probe.filled_by)
        yield from probe.fill(LATE, rest)
    if limit.capacity == 1 and probe.is_complete and not is_charged and probe.spare > 0:
        # A window that follows on from the first would end now, less than a window after the last admission.
        yield _after_anchor(2.02 * per)
        yield from probe.press(EARLY)


def _anchored_window(probe: Prober) -> Iterator[Step]:
    per = probe.limit.per
    yield from probe.fill(ANCHOR, 1)
    yield from probe.fill(FILL, probe.with_the_first)
    if probe.sure > 1 and probe.is_quick_to_fill:
        yield _after_anchor(0.2 * per)
    yield from probe.fill_until_refused(probe.sure - 1 - probe.with_the_first)
    yield from probe.serve_others(1)
    yield _after_anchor(_EARLY * per)
    yield from probe.press(EARLY, as_other_tool=True)
    yield _after_anchor(1.06 * per)
    yield from probe.fill("anchor-again", 1)
    yield from probe.fill(LATE, probe.sure - 1)
    # A window on the clock would have ended by now, since it began before the first request.
    yield Wait(0.97 * per, "anchor-again", "start")
    yield from probe.press_reconnected(EARLY, probe.limit.overshoot)


def _polled_window(probe: Prober) -> Iterator[Step]:
    """Find one edge by polling, and probe both sides of the next."""
    limit, write, per = probe.limit, probe.write, probe.limit.per
    yield from probe.fill_until_refused(probe.sure)
    yield from probe.serve_others(1)
    if probe.shares_with_other_tool:
        yield from probe.press(EARLY, as_other_tool=True)
    most = 2 * _POLLS if write.attempt and probe.spare > 10 * _POLLS else _POLLS
    polls = int(max(2, min(most, probe.spare - 1)))
    if polls < _FEWEST_POLLS:  # The edge is in the part that is left if the window began with our first request.
        yield Wait((1 - polls / _FEWEST_POLLS) * per - probe.fill_seconds)
    gap = per / max(polls, _FEWEST_POLLS)
    yield from probe.poll(gap, polls + 1)
    yield from probe.fill(FILL, probe.with_the_first)
    if probe.sure > 1 and probe.is_quick_to_fill:  # a sliding log would free only the poll's own slot
        yield Wait(0.2 * per, POLL, "start")
    yield from probe.list_tools()  # The first listing may have fallen into the window before.
    yield from probe.fill_again(limit.capacity - 1 - probe.with_the_first)
    if limit.overshoot or probe.spare > _FEW_REJECTIONS:  # On a slow machine, the next probe may come too late.
        yield from probe.press(TOP_UP)
    yield from probe.reconnect()
    yield probe.until_just_before_the_edge(gap)
    yield from probe.press(EARLY)
    yield Wait(1.003 * per + 2 * write.plan.expect.tick, POLL)
    yield from probe.fill(LATE, min(limit.capacity, max(1, write.room(probe.crew))))
    if limit.align and write.attempt:
        yield Wait(2.5 * per, POLL)
        yield from _start_off_the_clock(probe)


def _sampled_window(probe: Prober) -> Iterator[Step]:
    """Find the edges with few rejections: spread a window's requests evenly, then count how many it forgot."""
    size, per = probe.limit.capacity, probe.limit.per
    # A listing in the middle of one quick fill shows if it takes a slot.
    if probe.write.attempt and (probe.spare > 3 or probe.lasting_room > 4 * size):
        yield from probe.fill(FILL, size // 2)
        yield from probe.list_tools()
        yield from probe.fill(FILL, probe.sure - size // 2)
        yield Wait(2.1 * per)
    groups = min(probe.sure, _POLLS)
    for turn in range(min(2 if size >= _FEWEST_POLLS else 3, max(1, int(probe.write.spare_rejections) - 1))):
        if turn:
            yield Wait((1.1 + 0.23 * turn) * per)
        for group in range(groups):
            if group:
                yield _after_anchor(0.9 * per * group / groups)
            count = probe.sure * (group + 1) // groups - probe.sure * group // groups
            yield from probe.fill(FILL if group else ANCHOR, count)
        yield _after_anchor(0.92 * per)
        if turn:
            yield from probe.press_reconnected(EARLY, size // 2, size)
            continue
        yield from probe.press(EARLY, size // 2, size)
        yield from probe.serve_others(1)
        if probe.shares_with_other_tool:
            yield from probe.press(EARLY, as_other_tool=True)
        if not probe.limit.align:  # a window that began with the first request has just ended
            yield _after_anchor(1.04 * per)
            yield from probe.press(LATE, 1, 3 * math.ceil(size / groups))


def _sliding_counter(probe: Prober) -> Iterator[Step]:
    """Its slots come back one by one through the next window, so it is topped up again and again."""
    limit, size, per = probe.limit, probe.limit.capacity, probe.limit.per
    windows = 1.85 + 0.5 * probe.write.attempt * (probe.lasting_room > 4 * size + 10)
    # A bucket looks like a counter whose window ended just after the fill, unless it was filled in two parts.
    pause = 0.35 if probe.write.attempt % 2 and probe.sure > 2 and probe.is_quick_to_fill else 0.0
    first = probe.sure // 3 if pause else 1
    yield from probe.fill(ANCHOR, first)
    if pause:
        yield _after_anchor(pause * per)
    yield from probe.fill_until_refused(probe.sure - first)
    yield from probe.serve_others(size)
    if probe.shares_with_other_tool:
        yield from probe.press(EARLY, as_other_tool=True)
    start = pause + max(0.1, probe.fill_seconds / per)
    points = int(min(windows / min(0.3, max(0.04, size / 200)), max(probe.spare + 1, 1 if probe.spare < 0 else 2)))
    if limit.rejections_charged:
        points = min(points, max(3, size // 3))
    for point in range(1, points + 1):
        yield _after_anchor((start + (windows - start) * point / points) * per)
        returned = min(size, math.ceil(size * windows / points))
        if point == points:
            yield from probe.reconnect()
        yield from probe.press(LATE, returned, returned, goes_on=point in (1, points))
    if probe.is_complete and (limit.align == "first-request" or (limit.align and probe.write.attempt)):
        yield _after_anchor((math.ceil(windows) + 1.5) * per)
        yield from _start_off_the_clock(probe)


def _start_off_the_clock(probe: Prober) -> Iterator[Step]:
    """After an empty window, begin halfway to the clock's next edge. Only a window on the clock ends there."""
    limit = probe.limit
    yield from probe.fill("anchor-again", 1)
    yield from probe.fill(FILL, probe.sure - 1)
    yield Wait(0.9 * limit.per, "anchor-again", "start")
    yield from probe.press(EARLY, limit.overshoot if limit.align == "first-request" else limit.capacity)


def _bucket(probe: Prober) -> Iterator[Step]:
    limit, write, size = probe.limit, probe.write, probe.limit.capacity
    rate, ahead = limit.requests / limit.per, write.refills_in_a_round_trip(limit)
    has_room = write.room(probe.crew) > size + 3 * ahead and not write.plan.expect.concurrency
    if probe.lasting_room > 1.5 * size + 12:
        yield from _take_and_regain(probe, rate)
    yield from probe.list_tools()
    if ahead and 6 * ahead < probe.spare and has_room and not limit.rejections_charged:
        yield from _fast_bucket(probe, rate, ahead + limit.overshoot)
        return
    if limit.rejections_charged and write.attempt % 2 and not limit.overshoot:
        yield from _bucket_without_rejections(probe, rate)
        return
    rejected_before = write.rejections
    yield from probe.fill(ANCHOR, 1)
    if probe.spare < _FEW_REJECTIONS and not probe.tests_faults:
        yield from probe.fill(FILL, probe.sure - 1)
    else:
        yield from probe.fill_until_refused(probe.sure - 1)
    yield from probe.serve_others(size)
    # A whole number of tokens has come back between the two probes, or the bucket would hide a fraction.
    tokens = max(1, min(size * 5 // 6, write.room(probe.crew, lasting=limit.per / 2) - 5))
    is_slow = probe.fill_seconds > size / rate / 20
    since = TOP_UP if is_slow and probe.tests_faults else ANCHOR
    for share in (0.45, 0.85):
        yield Wait(share * tokens / rate, since, "start")
        charged = (write.rejections - rejected_before) * limit.rejections_charged
        yield from probe.fill(FILL, math.floor(0.4 * tokens) - charged - probe.slack * is_slow)
    yield Wait(_EARLY * tokens / rate, since, "start")
    yield from probe.press(EARLY, tokens // 6, tokens // 2, as_other_tool=True)
    yield Wait(_LATE * tokens / rate, since, "start")
    yield from probe.press_reconnected(LATE, 1 + tokens // 10, tokens // 2)
    if write.spare_rejections >= 3:  # a rejection that is charged puts the next token off
        yield from probe.poll(0.3 / rate, 5)
        if limit.rejections_charged:
            yield from probe.press(LATE)
    if is_slow and not write.attempt:
        yield from probe.crowd_the_next_token()
    if limit.overshoot and write.attempt:
        yield from _outlast_the_overshoot(probe, rate)
    if size / rate < _SHORT and probe.spare > 30 * rate * _SHORT / size + 3 * rate and not limit.rejections_charged:
        yield from _sustain(probe, rate)


def _outlast_the_overshoot(probe: Prober, rate: float) -> Iterator[Step]:
    """An overshoot hides that many tokens, so go on until a rate that is 10% off would be further out."""
    tokens = max(1, probe.limit.capacity * 2 // 3)
    for _ in range(min(_MOST_REFILLS, math.ceil(12 * (probe.limit.overshoot + 2) / tokens))):
        if probe.spare < 2 or probe.write.room(probe.crew, lasting=probe.limit.per / 2) < tokens + 2:
            return
        yield Wait(tokens / rate)
        yield from probe.press(LATE, tokens, tokens + 1)


def _bucket_without_rejections(probe: Prober, rate: float) -> Iterator[Step]:
    """A rejection that is charged blurs what the bucket holds, so none is due before the last request."""
    tokens = max(1, probe.sure * 5 // 6)
    yield from probe.fill(ANCHOR, probe.sure)
    yield _after_anchor(1.04 * tokens / rate)
    yield from probe.fill(LATE, tokens)
    yield _after_anchor(1.97 * tokens / rate)
    yield from probe.press(EARLY, tokens - 1, tokens)


def _take_and_regain(probe: Prober, rate: float) -> Iterator[Step]:
    """A bucket is full again once it has refilled, where a sliding counter would still weigh these."""
    size, write = probe.limit.capacity, probe.write
    if probe.is_complete and size > 1:
        count = min(size, max(3, math.ceil(size / 5)), max(1, write.room(probe.crew)))
        yield from probe.fill("sample", count)
        # A slightly larger bucket, if earlier traffic had emptied it, would take longer to be full.
        more = 2 + size / 10 if write.attempt else 0
        yield Wait((1.12 * count + more) / rate + 2 * write.plan.expect.tick, "sample")


def _fast_bucket(probe: Prober, rate: float, ahead: int) -> Iterator[Step]:
    """Only a crowd can empty it."""
    write, crew, size = probe.write, probe.crew, probe.limit.capacity
    yield from write.make_room(size + ahead + len(crew), crew)
    yield write.send(ANCHOR, size + ahead, identities=crew, pace=TOGETHER, rejections=ahead)
    yield from probe.serve_others(size)
    for share in (0.5, 1.0):
        yield _after_anchor(share * size / rate)
        if share == 1:
            yield from probe.reconnect()
        yield from write.make_room(size // 2 + ahead + len(crew), crew)
        yield from probe.press(LATE, size // 2, size // 2, as_other_tool=share < 1)
    yield from _sustain(probe, rate)


def _sustain(probe: Prober, rate: float) -> Iterator[Step]:
    """Press a little harder than it refills, for long enough that delays no longer blur the rate."""
    write, size = probe.write, probe.limit.capacity
    seconds = max(_SHORT, min(size / rate, 5.0)) * (1 + write.attempt)
    refills, factor = rate * seconds, max(1.5, min(12.0, 24 / size))
    over = int(min((factor - 1) * refills, probe.spare - 2))
    count = min(math.ceil(refills) + over, write.room(probe.crew) - len(probe.crew))
    if count > refills:
        yield write.send(LATE, count, identities=probe.crew, pace=Pace(seconds), rejections=over)
