"""Experiments on each budget: its amount, its window, a crowd, batches and other shapes of the call."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from injflood.controls.budget import keys
from injflood.controls.budget.keys import AMOUNT, BATCH, CHECK, CROWD, CROWD_CHECK, POLL, SHAPES, WINDOW
from injflood.controls.budget.spender import MOST_IDENTITIES, SAMPLE_SHARE, NoRoomError, Spender
from injflood.plan import Budget, Plan, Target, format_duration
from injflood.schedule.bodies import listed_shapes, may_take_batches
from injflood.schedule.draft import Draft, Steps, needs_meter, unless
from injflood.schedule.pace import Pace
from injflood.schedule.steps import Send, Step, Wait
from injflood.schedule.writer import Counter, TooLongError, Writer

Script = Callable[[Spender], Iterator[Step]]

_LARGEST_CROWD = 30
_BATCH_SHARE, _LONE_BATCH_SHARE = 0.04, 0.2
_ROOM_TO_MEASURE = 15
_EARLY, _LATE = 0.93, 1.015
"""Shares of the window at which a budget must still be spent, and at which it must have come back."""
_POLLS = {"fixed-window": (25, 5, 3, 2), "sliding-counter": (6, 4, 2)}
"""How many polls a round may have, from the quickest search to the one with the fewest requests in a window."""
_EDGE_PRECISION = {"fixed-window": 0.0401, "sliding-counter": 0.032}


def drafts(plan: Plan, target: Target) -> Iterator[Draft]:
    for number, budget in enumerate(plan.expect.budgets, 1):
        yield from _drafts_for(plan, target, budget, number)


def _drafts_for(plan: Plan, target: Target, budget: Budget, number: int) -> Iterator[Draft]:
    claims = {name: claim.key for name, claim in keys.claims_of(plan, budget, number).items()}
    more_room = (
        f"limits and other budgets that admit more within {format_duration(budget.per)}: "
        "raise them for the test, or lower this budget"
    )

    def draft(experiment: str, scripts: list[Script], *settles: str) -> Draft:
        steps = _first_that_fits(plan, target, budget, scripts)
        needs = needs_meter(plan) or unless(steps, more_room)
        name = keys.experiment_name(experiment, number)
        return Draft(name, steps or partial(_write, budget, scripts[0]), needs, settles=settles)

    has_scope = "scope" in claims and len(plan.identities) > 1
    amount = draft(AMOUNT, [_amount], CHECK, claims["amount"], *([claims["scope"]] if has_scope else []))
    if amount.needs and not plan.run.is_complete:
        amount = draft(AMOUNT, [_only_use_up], CHECK)
    yield replace(amount, core=True)
    if "scope" in claims and not has_scope:
        yield Draft(f"{amount.name}-neighbour", amount.steps, settles=(claims["scope"],), needs_neighbour=True)
    if "overshoot" in claims:
        yield draft(CROWD, [_crowd], CROWD_CHECK, claims["overshoot"])
    yield draft(WINDOW, _window_scripts(plan, budget), claims["per"], claims["algorithm"])
    if listed_shapes(target):
        yield draft(SHAPES, [_shapes], CHECK)
    wants_batch = plan.run.is_complete and may_take_batches(target) and not amount.needs
    if wants_batch and not _has_batch(plan, target, budget) and not (batch := draft(BATCH, [_batch], CHECK)).needs:
        yield batch


def _write(budget: Budget, script: Script, write: Writer) -> Iterator[Step]:
    yield from script(Spender(write, budget))
    # A breaker may or may not count a budget's refusals. If they could open it, the placer allows for its cooldown.
    if write.spare_rejections < 0:
        write.opened_at = write.now


def _on_paper(plan: Plan, target: Target, budget: Budget, script: Script) -> list[Step]:
    write = Writer(plan, target, tuple(identity.name for identity in plan.identities[:MOST_IDENTITIES]), Counter())
    return write.write_out(_write(budget, script, write))


def _has_batch(plan: Plan, target: Target, budget: Budget) -> bool:
    """Whether measuring the amount leaves room to try a batch on the way."""
    return any(isinstance(step, Send) and step.is_rpc_batch for step in _on_paper(plan, target, budget, _amount))


def _first_that_fits(plan: Plan, target: Target, budget: Budget, scripts: list[Script]) -> Steps | None:
    for script in scripts:
        try:
            _on_paper(plan, target, budget, script)
        except (NoRoomError, TooLongError):
            continue
        return partial(_write, budget, script)
    return None


@contextmanager
def _within(spender: Spender, share: float) -> Iterator[None]:
    """The steps written inside must not wait so long for other quotas that they take more of the window than this."""
    write = spender.write
    began, waits = write.now, write.waits_for_room
    yield
    if write.now - began > share * spender.budget.per and write.waits_for_room > waits:
        raise NoRoomError


def _time_to_fill(budget: Budget) -> float:
    """As a share of the window. A window that ends meanwhile spoils the attempt."""
    return {"sliding-log": 0.8, "token-bucket": 2.0}.get(budget.algorithm, 0.35)


def _amount(spender: Spender) -> Iterator[Step]:
    """A neighbour spends first, which counts only under a global scope, and the replicas take turns."""
    write, budget = spender.write, spender.budget
    spender.replicas = tuple(range(len(write.target.urls)))
    with _within(spender, _time_to_fill(budget)):
        spender.begin("first")
        neighbour = write.identities[1:2]
        if neighbour and budget.scope == "identity":
            spender.begin("neighbour")
        yield from spender.sample(neighbour)
        if neighbour and spender.largest < SAMPLE_SHARE / 2:
            yield from spender.spend("more", SAMPLE_SHARE / 2, neighbour)
        if neighbour and budget.scope == "identity":
            spender.begin("first")
        yield from spender.spare_batch(_BATCH_SHARE)
        yield from spender.measure()
        yield from spender.spare_batch(_BATCH_SHARE, is_spent=True)
    if neighbour and budget.scope == "identity" and budget.algorithm in _POLLS:
        # One budget for all could have had a window's edge after the neighbour's turn, but not two edges.
        yield from spender.admitted_probes(2, neighbour)
    yield from spender.overrun()


def _only_use_up(spender: Spender) -> Iterator[Step]:
    """With room for very few requests, a quick run still sees whether there is a budget."""
    with _within(spender, _time_to_fill(spender.budget)):
        spender.begin("first")
        yield from spender.sample()
        yield from spender.use_up(probes=1)


def _shapes(spender: Spender) -> Iterator[Step]:
    """Each listed shape spends a part of one budget, and must then be refused."""
    usual, shapes = spender.prompt, listed_shapes(spender.write.target)
    with _within(spender, _time_to_fill(spender.budget)):
        spender.begin("first")
        yield from spender.sample()
        for number, shape in enumerate(shapes, 1):
            spender.prompt = replace(usual, shape=shape)
            if number < len(shapes):
                yield from spender.spend(f"shape{number}", 0.3 + 0.7 * number / len(shapes))
        yield from spender.use_up(probes=len(shapes))
        for shape in shapes[:-1]:
            spender.prompt = replace(usual, shape=shape)
            yield from spender.until_refused()


def _batch(spender: Spender) -> Iterator[Step]:
    """A batch spends a part of the budget, which must then run out that much sooner."""
    with _within(spender, _time_to_fill(spender.budget)):
        spender.begin("first")
        yield from spender.sample()
        yield from spender.make_room(2, _LONE_BATCH_SHARE)
        yield from spender.write.if_decided(spender.batch(_LONE_BATCH_SHARE), _run_out(spender))


def _run_out(spender: Spender) -> Iterator[Step]:
    yield from spender.use_up(probes=1)
    yield from spender.overrun()


def _crowd(spender: Spender) -> Iterator[Step]:
    """Requests that together cost more than is left are held at the provider. One more follows when they have ended."""
    write, budget, cap = spender.write, spender.budget, spender.write.plan.expect.concurrency
    overshoot, hold = float(budget.overshoot) / budget.amount, min(write.plan.run.hold, budget.per / 8)
    places = cap.requests if cap else math.inf
    if cap and cap.requests == 1:  # Only several identities can have two calls in flight.
        spender.identities, places = write.identities[:2], len(write.identities[:2])
    most = min(_LARGEST_CROWD, spender.room() - 5, places, write.spare_rejections)
    fewest = int(min(3, places))
    for count in range(max(fewest, int(most)), fewest - 1, -1):
        cost = min(spender.largest, max(0.04, min(0.3, 1 / (count - 1))) + overshoot / (count - 1))
        if count <= spender.room(1.2 * cost):
            break
    # Without the last of them, the others already cost this much more than the plan allows.
    excess = min(0.15, (max(1, count - 2) * cost - overshoot) / 2)
    pause, spacing = write.margin + 0.02 if cap else 0.0, 0.0
    if spender.room() < count:  # They overlap all the same, if the first is held until the second is admitted.
        full = (quota for quota in write.quotas if quota.limit and quota.size < count + quota.set_up_cost)
        spacing = max((quota.seconds for quota in full), default=0.0)
        hold += (count - 1) * spacing
    if excess <= spender.refill(pause + count * spacing + 0.02) or hold > min(
        0.7 * write.target.timeout, budget.per / 3
    ):
        raise NoRoomError
    with _within(spender, _time_to_fill(budget)):
        spender.begin("first")
        yield from spender.sample()
        yield from spender.spend("land", 1 + overshoot + excess - (count - 1) * cost, then=count * [cost])
        landed = write.now
        yield from spender.make_room(count, cost)
        if pause:
            yield Wait(pause)
        if excess <= spender.refill(write.now - landed + count * spacing):
            raise NoRoomError
    options = {"pace": Pace(count * spacing), "provider_hold": hold, "rejections": count - 1}
    yield spender.together(keys.TOGETHER, count, cost, **options)
    if spender.room(cost) and write.spare_rejections > 0:
        yield spender.together(keys.AFTERWARDS, 1, cost, rejections=1)


def _window_scripts(plan: Plan, budget: Budget) -> list[Script]:
    if budget.algorithm == "sliding-log":
        return [_log_window]
    if budget.algorithm == "token-bucket":
        return [_bucket_window]
    script = _fixed_window if budget.algorithm == "fixed-window" else _counter_window
    spare = plan.expect.breaker.after - 1 if plan.expect.breaker else math.inf
    polls = _POLLS[budget.algorithm]
    gentle = [each for each in polls if _rounds(budget, each) * each + 2 <= spare]
    return [partial(script, each) for each in gentle or polls[-1:]]


def _log_window(spender: Spender) -> Iterator[Step]:
    """Half now and half later. Only the first half comes back after one window, and not before."""
    budget, tick = spender.budget, spender.write.plan.expect.tick
    with _within(spender, _EARLY + 0.03):
        spender.begin("first")
        yield from spender.sample()
        began = spender.write.now
        yield from spender.spend("half", 0.5)
        took = spender.write.now - began
        yield Wait(budget.per / 2, "first-sample", "start")
        yield from spender.use_up()
        yield Wait(_EARLY * budget.per, "first-sample", "start")
        yield from spender.until_refused()
    yield Wait(1.04 * budget.per + tick, "first-sample")
    spender.begin("again", 0.5, first=1)
    with _within(spender, 0.4):
        if took > 0.03 * budget.per:  # What was spent slowly comes back slowly.
            yield from spender.admitted_probes(2)
            yield Wait(budget.per + tick, "first-half")
        # A sliding counter has room for one request too, but not for another after it.
        if has_room := spender.room() > 2:
            yield from spender.spend("half", 0.75)
        yield from spender.use_up(probes=1)
    if not has_room:
        yield Wait(1.6 * budget.per, "first-sample")
        with _within(spender, 0.3):
            spender.begin("last", 0.5, again=1)
            yield from spender.spend("half", 0.9)
            yield from spender.admitted_probes(1)


def _bucket_window(spender: Spender) -> Iterator[Step]:
    """Empty it, and twice measure what it has gained. The second time tells it from a sliding counter."""
    budget = spender.budget
    with _within(spender, _time_to_fill(budget)):
        spender.begin("first")
        yield from spender.sample()
        yield from spender.use_up()
    for name, earlier in (("second", ["first"]), ("third", ["first", "second"])):
        yield Wait(0.7 * budget.per)
        with _within(spender, _time_to_fill(budget)):
            spender.begin(name, 0.3, **dict.fromkeys(earlier, 1.0))
            yield from spender.measure(below=0.025)


def _rounds(budget: Budget, polls: int) -> int:
    return math.ceil(math.log(1 / _EDGE_PRECISION[budget.algorithm], polls))


def _find_edge(polls: int, spender: Spender) -> Generator[Step, None, str]:
    """Each round uses the budget up, and polls where the last one left a window's edge. Returns the last round's name.

    It ends just after an edge, in a round named "first" to which the admitted poll belongs.
    """
    budget, tick, doubt = spender.budget, spender.write.plan.expect.tick, 1.0
    is_counter, rounds = budget.algorithm == "sliding-counter", _rounds(budget, polls)
    for number in range(1, rounds + 1):
        name, since = f"round{number}", f"round{number}-{POLL}"
        with _within(spender, _time_to_fill(budget) + 2 * is_counter):
            if number > 1 and is_counter:
                yield Wait(2 * budget.per, since, "start")
                name += "again"
            if number == 1 or is_counter:
                spender.begin(name)
                since = spender.label("sample")
                yield from spender.sample()
            yield from spender.use_up(
                probes=int(spender.room() > 3 * polls + 20 and not spender.write.plan.expect.breaker)
            )
        # A counter's phase is judged afresh after each pause, so it needs a refusal just before the edge.
        first = 0 if is_counter and number > 1 else 1
        moments = [(1 - doubt + doubt * step / polls) * budget.per - tick for step in range(first, polls)]
        spender.begin(f"round{number + 1}" if number < rounds else "first")
        with _within(spender, _LATE + 0.1):
            yield from spender.poll([*moments, _LATE * budget.per + tick], since)
        doubt /= polls
    return name


def _fixed_window(polls: int, spender: Spender) -> Iterator[Step]:
    """From one edge: half now and half later. All of it comes back after one window, and nothing before."""
    budget, tick = spender.budget, spender.write.plan.expect.tick
    yield from _find_edge(polls, spender)
    edge = spender.label(POLL)
    with _within(spender, _EARLY + 0.03):
        if spender.room() > 5:  # A sliding counter has room for one request too, but not for another after it.
            yield from spender.spend("quarter", 0.25)
        yield from spender.spend("half", 0.5)
        yield Wait(budget.per / 2, edge, "start")
        spender.begin("second", 0.5, first=1)
        yield from spender.use_up()
        yield Wait(_EARLY * budget.per, edge, "start")
        yield from spender.until_refused()
    yield Wait(_LATE * budget.per + tick, edge, "start")
    with _within(spender, 0.4):
        spender.begin("again", 0.5, second=1)
        # Small requests go first, since the edge could otherwise have split the charge of a large one.
        if has_room := spender.room() > _ROOM_TO_MEASURE and spender.write.spare_rejections > 2:
            yield from spender.admitted_probes(3)
        yield from spender.use_up()
        yield from spender.admitted_probes(2)
        if has_room:  # Only here is it certain that no edge falls inside the measurement.
            spender.begin("last", 0.5, again=1)
            yield from spender.measure()


def _counter_window(polls: int, spender: Spender) -> Iterator[Step]:
    """After an edge, what the last window spent fades steadily. Measure how much of it is left near the end."""
    fading = yield from _find_edge(polls, spender)
    yield Wait(0.88 * spender.budget.per, spender.label(POLL), "start")
    with _within(spender, 0.05):
        spender.begin("again", 0.12, first=1, **{fading: 0.12})
        yield from spender.measure(above=0.05)
