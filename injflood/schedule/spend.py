"""Experiments on what is counted at the meter: concurrent calls, tokens, and attempts when the provider fails."""

import math
from collections.abc import Iterator

from injflood.history import REJECTED
from injflood.plan import Plan
from injflood.schedule.bodies import params_for
from injflood.schedule.pace import TOGETHER
from injflood.schedule.steps import Step, Wait
from injflood.schedule.writer import Draft, Writer, needs_meter, needs_slots, unless

_BUDGET_REQUESTS = 12
_MOST_TOKENS_A_REQUEST = 50_000
_FOUR_TOKENS = "pears and plums "
_RELEASE_SECONDS = 1.0


def drafts(plan: Plan) -> Iterator[Draft]:
    if cap := plan.expect.concurrency:
        for name, steps, slots in (
            ("concurrency", _concurrency, cap.requests + 2),
            ("cancel", _cancel, 2 * cap.requests),
        ):
            needs = needs_meter(plan) or needs_slots(plan, slots)
            yield Draft(name, steps, needs, core=name == "concurrency", slots=slots)
    if plan.expect.budget:
        fits = _budget_shape(plan)[1] <= _MOST_TOKENS_A_REQUEST
        needs = (
            needs_meter(plan) or needs_slots(plan, 4) or unless(fits, "a budget that one window's requests can spend")
        )
        yield Draft("budget", _budget, needs, core=True)
    if plan.expect.retries:
        yield Draft("retries", _retries, needs_meter(plan) or needs_slots(plan, 2), core=True, slots=2)


def _concurrency(write: Writer) -> Iterator[Step]:
    cap = write.plan.expect.concurrency
    assert cap
    yield write.send("together", cap.requests + 2, pace=TOGETHER, provider_hold=2 * write.plan.run.hold)


def _cancel(write: Writer) -> Iterator[Step]:
    cap, hold = write.plan.expect.concurrency, write.plan.run.hold
    assert cap
    yield write.send("cancelled", cap.requests, pace=TOGETHER, provider_hold=3 * hold, cancel_after=2 * hold)
    yield Wait(2 * hold + _RELEASE_SECONDS + write.margin)
    yield write.send("afterwards", cap.requests, pace=TOGETHER, provider_hold=hold)


def _budget_shape(plan: Plan) -> tuple[int, int]:
    """How many requests to send, and the tokens in each, so that half of them spend the budget."""
    budget, limit = plan.expect.budget, plan.expect.tightest
    assert budget
    tokens = budget.amount / budget.cost(1, 0)
    count = max(_BUDGET_REQUESTS, 2 * math.ceil(tokens / _MOST_TOKENS_A_REQUEST))
    count = min(count, limit.capacity if limit else 1000)
    return count, math.ceil(tokens / max(1, count // 2))


def _budget(write: Writer) -> Iterator[Step]:
    count, tokens = _budget_shape(write.plan)
    params = params_for(write.target, f"{write.text} {_FOUR_TOKENS * math.ceil(tokens / 4)}")
    yield write.send("spend", count, params=params, until=(REJECTED, 2))


def _retries(write: Writer) -> Iterator[Step]:
    for status in (500, 429):
        yield write.send(f"provider-{status}", provider_status=status)
