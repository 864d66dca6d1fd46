"""Measure a bucket that refills in steps and holds more than one step brings. Any other is a fixed window."""

from collections.abc import Iterator

from injflood.controls.limit.prober import FILL, POLL, TOP_UP, Prober
from injflood.schedule.steps import Step, Wait

_POLLS = 20
_FEW_REJECTIONS = 8
_COUNTED_STEPS = 14
"""One step more or less in this many is an error of under 10%."""


def stepped_bucket(probe: Prober) -> Iterator[Step]:
    limit = probe.limit
    yield from probe.fill("anchor", 1)
    yield from probe.fill_until_refused(probe.sure - 1)
    yield from probe.serve_others(1)
    if probe.shares_with_other_tool:
        yield from probe.press("early", as_other_tool=True)
    yield from _time_a_step(probe) if probe.spare >= _POLLS + _FEW_REJECTIONS else _count_steps(probe)
    # A step may have fallen inside the first burst, so the bucket is emptied again between two of them.
    yield Wait(limit.memory + 0.3 * limit.per)
    yield from probe.fill_again(probe.sure)
    yield from probe.press_reconnected(TOP_UP, 0, limit.requests)


def _time_a_step(probe: Prober) -> Iterator[Step]:
    """Find one step by polling, and probe both sides of the next."""
    limit, per = probe.limit, probe.limit.per
    yield from probe.poll(per / _POLLS, _POLLS + 1)
    yield from probe.fill(FILL, limit.requests - 1)
    yield from probe.press(TOP_UP)
    yield probe.until_just_before_the_edge(per / _POLLS)
    yield from probe.press("early")
    yield Wait(1.02 * per + 2 * probe.write.plan.expect.tick, POLL)
    yield from probe.fill("late", limit.requests)
    yield from probe.press("late")


def _count_steps(probe: Prober) -> Iterator[Step]:
    """With few rejections to spare, take what each step brings for so long that their number gives their length."""
    limit = probe.limit
    for number in range(1, _COUNTED_STEPS + 1):
        yield Wait((number + 0.2) * limit.per + probe.fill_seconds, "anchor", "start")
        yield from probe.fill("late", limit.requests)
    yield from probe.press("late", 0, limit.requests)
