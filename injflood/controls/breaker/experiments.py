"""Experiments on a breaker of either kind. Each opens it, does one thing, and probes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from injflood.controls.breaker import names
from injflood.controls.breaker.by_failures import FAILING, FailureScript
from injflood.controls.breaker.by_rejections import RejectionScript
from injflood.controls.breaker.names import COOLS, HALF_OPENS, NEIGHBOUR, NOT_EARLY, OPENS, experiment_name
from injflood.controls.breaker.script import BEFORE_THE_END, Script
from injflood.controls.flood import glance_seconds
from injflood.plan import Plan, Target
from injflood.schedule.draft import Draft, Steps, Turn, needs_meter, unless
from injflood.schedule.pace import TOGETHER
from injflood.schedule.steps import Hook, Reconnect, Step, Wait
from injflood.schedule.writer import Writer

_OVER_THE_PROBES = 10
_SLOW_RESTART = 20.0
_CLEAR_OF_THE_PROBE = 0.05
"""A storm that may have overtaken the probe may have taken its slot."""


def drafts(plan: Plan, target: Target) -> Iterator[Draft]:
    for breaker in plan.expect.breakers:
        script = (FailureScript if breaker.counts_failures else RejectionScript)(plan, target, breaker)
        yield from script.preliminaries()
        yield from _Experiments(script).drafts()
        if (breaker.of or breaker.after) > 1:
            yield from script.counting()
        yield from script.clearing()


class _Experiments:
    def __init__(self, script: Script) -> None:
        self._script, self._plan, self._breaker = script, script.plan, script.breaker
        self._on_failures, self._is_complete = script.breaker.counts_failures, script.plan.run.is_complete
        # A quick run leaves a breaker on failures open, so there its cooldown has to follow the other probes.
        shares_cooldown = self._on_failures or (self._is_complete and self._breaker.cooldown >= _SLOW_RESTART)
        self._cooldown_follows = shares_cooldown and not script.is_scarce
        self._crowd = self._crowd_size()
        self._has_crowd = self._crowd > (self._breaker.probes or self._crowd) and not needs_meter(self._plan)

    def drafts(self) -> Iterator[Draft]:
        script, plan, breaker = self._script, self._plan, self._breaker
        figures: tuple[str, ...] = ("share", "of") if breaker.share else ("after",)
        if self._on_failures:
            figures = ("on", *figures)
        elif not (plan.refusal.tells_breaker_apart or self._is_complete):
            figures = ()
        if breaker.after == 1:
            figures += ("consecutive", "within")
        yield script.draft(names.TRIP, self._trip, core=True, settles=(OPENS, NOT_EARLY, *map(script.key, figures)))
        neighbour = (NEIGHBOUR, script.key("scope"))
        yield self._follower(names.BREAKER_NEIGHBOUR, self._neighbour, settles=neighbour, needs_neighbour=True)
        replicas = unless(script.target.replicas, "target.replicas")
        yield self._follower(names.BREAKER_REPLICA, self._replicas, replicas, settles=(names.SHARED,))
        yield self._follower(names.BREAKER_RECONNECT, self._reconnect, core=True, settles=(names.RECONNECT,))
        if self._on_failures:
            yield self._restart_draft()
        if glance_seconds(plan, breaker.cooldown) and not script.is_scarce:
            yield self._follower(names.COOLDOWN_GLANCE, self._glance, is_glance=True)
        if self._on_failures and breaker.probes:
            needs = unless(self._has_crowd, f"limits that allow more than {breaker.probes} requests at once")
            yield self._follower(
                names.FAILED_PROBE, self._failed_probe, needs, settles=() if needs else (names.REOPENS,)
            )
        yield from self._cooldown_drafts()
        if not self._on_failures:
            yield self._restart_draft()

    def _follower(self, name: str, steps: Steps, needs: str = "", **options: Any) -> Draft:
        """It follows the trip if the limiter has slots for that. Otherwise it opens the breaker anew."""
        if self._script.is_scarce:
            return self._script.draft(name, partial(self._on_its_own, steps, name), needs, **options)
        follows = experiment_name(self._breaker, names.TRIP), steps
        return self._script.draft(name, None, needs, follows=follows, on_open_breaker=True, **options)

    def _restart_draft(self) -> Draft:
        needs = unless(self._plan.hooks.restart, "hooks.restart")
        options: dict[str, Any] = {"settles": (names.RESTART,), "alone": True}
        if self._on_failures and (self._breaker.cooldown >= _SLOW_RESTART or not self._is_complete):
            return self._follower(names.BREAKER_RESTART, self._restart, needs, **options)
        steps = partial(self._on_its_own, self._restart, names.BREAKER_RESTART)
        return self._script.draft(names.BREAKER_RESTART, steps, needs, **options)

    def _cooldown_drafts(self) -> Iterator[Draft]:
        script, breaker = self._script, self._breaker
        cooldown, probes = script.key("cooldown"), (HALF_OPENS, script.key("probes"))
        is_split = script.is_scarce or (self._has_crowd and script.crowd_is_late)
        settles = (COOLS, cooldown, *(probes if self._has_crowd else ()))
        steps = partial(self._cool_down, is_split)
        turn = script.turn if self._on_failures else Turn.USUAL
        if self._cooldown_follows:
            yield self._follower(names.COOLDOWN, steps, settles=settles)
        else:
            yield script.draft(names.COOLDOWN, partial(self._opened, steps), settles=settles, turn=turn)
        if is_split:
            steps = partial(self._opened, self._pester_until_closed)
            yield script.draft(names.COOLDOWN_END, steps, settles=(COOLS, cooldown), turn=turn)
        if breaker.probes and not self._has_crowd:
            needs = needs_meter(self._plan) or f"limits that allow more than {breaker.probes} requests at once"
            yield script.draft(names.HALF_OPEN, None, needs, settles=probes)

    def _crowd_size(self) -> int:
        """It leaves a slot free if it can, so that the limiter cannot explain its refusals."""
        expect, probes = self._plan.expect, self._breaker.probes or 0
        sizes = [probes + (1 if self._on_failures else _OVER_THE_PROBES)]
        sizes += [limit.capacity - (limit.capacity > probes + 1) for limit in expect.limit]
        return min(*sizes, expect.concurrency.requests if expect.concurrency else sizes[0])

    def _trip(self, write: Writer) -> Iterator[Step]:
        yield from self._script.approach(write)
        yield from self._script.open(write)
        yield from self._probe(write, "confirm")
        if not self._cooldown_follows:
            yield from self._script.close(write)

    def _opened(self, steps: Steps, write: Writer) -> Iterator[Step]:
        yield from self._script.open(write)
        yield from steps(write)

    def _on_its_own(self, steps: Steps, name: str, write: Writer) -> Iterator[Step]:
        yield from self._script.open(write)
        if name == names.BREAKER_NEIGHBOUR and self._breaker.scope != "global":
            yield from self._probe(write, "confirm")
        yield from steps(write)
        yield from self._script.close(write)

    def _probe(self, write: Writer, label: str = "probe", count: int = 1, **options: Any) -> Iterator[Step]:
        if label == "confirm" and self._on_failures:
            yield from write.clear_the_cap(self._breaker.cooldown / 10)
        yield from self._script.wait_for_room(write, count)
        yield write.send(label, count, **options)

    def _neighbour(self, write: Writer) -> Iterator[Step]:
        if any(limit.is_shared for limit in self._plan.expect.limit):
            yield from self._script.wait_for_room(write)
        yield write.send("probe", neighbour=True)

    def _replicas(self, write: Writer) -> Iterator[Step]:
        others = tuple(range(1, len(write.target.urls)))
        yield from self._probe(write, count=len(others), replicas=others)

    def _reconnect(self, write: Writer) -> Iterator[Step]:
        yield from self._script.wait_for_a_session()
        yield Reconnect(write.identities[0])
        yield from self._probe(write)
        if self._script.storm and not self._script.is_scarce:
            yield Wait(_CLEAR_OF_THE_PROBE + 2 * self._plan.expect.tick)
            yield Reconnect(write.identities[0])
            yield write.send("storm", self._script.storm, own_links=True, pace=TOGETHER, usual=1)

    def _restart(self, write: Writer) -> Iterator[Step]:
        yield from self._script.wait_for_a_session()
        yield Hook("restart", write.identities[0])
        yield Reconnect(write.identities[0])
        yield from self._probe(write)

    def _glance(self, write: Writer) -> Iterator[Step]:
        """A run that cannot wait out the cooldown still sees whether the breaker closes far too soon."""
        yield Wait(glance_seconds(self._plan, self._breaker.cooldown), "trip")
        yield write.send("probe")

    def _failed_probe(self, write: Writer) -> Iterator[Step]:
        """The failed probes are a trip of their own, so a cooldown that follows is timed from them."""
        probes = self._breaker.probes or 0
        yield self._script.wait_out()
        yield from write.make_room(probes + 1)
        yield write.send("trip", probes, provider_status=FAILING)
        yield write.send("probe")

    def _cool_down(self, is_split: bool, write: Writer) -> Iterator[Step]:
        yield from self._script.wait_for_room(write)
        for share in (BEFORE_THE_END,) if self._is_complete else (0.0, 0.7, BEFORE_THE_END):
            yield Wait(share * self._breaker.cooldown, "trip")
            yield write.send("probe")
        if self._has_crowd:
            yield from self._send_crowd(write)
        elif is_split:
            yield from self._script.close(write)
        else:
            yield from self._probe_closed(write)

    def _pester_until_closed(self, write: Writer) -> Iterator[Step]:
        yield from self._script.pester(write)
        yield from self._probe_closed(write)

    def _probe_closed(self, write: Writer) -> Iterator[Step]:
        yield self._script.wait_out()
        yield write.send("closed")

    def _send_crowd(self, write: Writer) -> Iterator[Step]:
        yield self._script.wait_out()
        if self._on_failures:
            yield from write.make_room(self._crowd)
        else:
            yield Wait(write.limit.memory + write.margin, "probe" if self._script.is_scarce else "trip")
        yield write.send("half-open", self._crowd, pace=TOGETHER, provider_hold=2 * self._plan.run.hold)
