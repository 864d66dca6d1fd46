"""Carry out single steps and record them. The clock and the sender are given, so the simulator runs this too."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

from injflood.history import CANCELLED, UNKNOWN, ClockSkipped, Event, HookRan, ProviderCall, Reconnected, Record
from injflood.plan import Action, Plan, Scrubber
from injflood.runner.master.clock import Clock
from injflood.runner.master.skipping_clock import SkippingClock
from injflood.schedule.steps import Experiment, Hook, Send

_TIME_TO_CANCEL = 2.0


@dataclass
class SendJob:
    """One Send step. The sender fills in what became of it."""

    experiment: Experiment
    send: Send
    disturbed: bool
    """The run itself makes these requests fail or wait."""
    is_case: bool
    """For an injection case the reply is kept, and an error may be a refusal of its content."""
    start: float = 0.0
    end: float = 0.0
    outcomes: Counter[str] = field(default_factory=Counter)
    new_receipts: int = 0
    replays: int = 0
    """Answers whose receipt the run had seen before."""
    last: Record | None = None
    last_rejection: Record | None = None
    reply: Any = None
    provider_calls: list[ProviderCall] | None = None
    """They are kept only for a step that has a sizer."""


class StepSender(Protocol):
    """Everything that a step does to the target."""

    def send(self, job: SendJob) -> None:
        """Send the requests, and return once all their records are in the history."""

    def reconnect(self, target: str, identity: str) -> None: ...

    def list_tools(self, experiment: Experiment, identity: str) -> None: ...

    def run_hook(self, name: str, action: Action, values: Mapping[str, str], scrub: Callable[[str], str]) -> str:
        """Returns what went wrong, or "". `values` fill the action's placeholders."""

    def move_clock(self, seconds: float) -> None:
        """Add this much to the times of all later records and provider calls."""

    def oldest_provider_call(self) -> float | None:
        """When the oldest call that is still open at the meter began."""


class ClockHookError(Exception):
    """The target's time is no longer known, so the run must stop."""


@dataclass
class StepExecutor:
    plan: Plan
    run: str
    clock: Clock
    sender: StepSender
    write_event: Callable[[Event], None]
    undos: list[tuple[Experiment, Hook]] = field(default_factory=list)
    """The hooks that must still run, each with the experiment that owes it."""

    def __post_init__(self) -> None:
        self._under_way: list[float] = []
        self._unsettled_until = self._last_news = 0.0
        self._in_session: set[tuple[str, str]] = set()
        """By target and identity."""
        if self.plan.hooks.advance_clock:
            self.clock = SkippingClock(self.clock, self._advance_target, self._is_quiet)

    def recorded_until(self) -> float:
        """All that began before this moment is in the history. While nothing happens, it stays the same."""
        oldest = self.sender.oldest_provider_call()
        return min([*self._under_way, self._last_news, math.inf if oldest is None else oldest])

    def record(self, event: Event) -> None:
        self.write_event(event)
        self._last_news = self.clock.now()

    @cached_property
    def scrub(self) -> Scrubber:
        return Scrubber(self.plan, self.run)

    def send(self, experiment: Experiment, send: Send, is_case: bool = False) -> SendJob:
        disturbed = send.scripts_provider or send.cancel_after is not None or send.is_rpc_batch or bool(self.undos)
        job = SendJob(experiment, send, disturbed, is_case)
        if send.sizer:  # A function cannot travel to the workers.
            job.send, job.provider_calls = replace(send, sizer=None), []
        with self._acting():
            self.sender.send(job)
        if job.last and job.last.session:
            self._in_session.update((experiment.target, identity) for identity in send.identities)
        if job.outcomes[UNKNOWN] or job.outcomes[CANCELLED]:
            # The target may still be working on a request that we gave up on, and needs real time for that.
            seconds = self.plan.target(experiment.target).timeout if job.outcomes[UNKNOWN] else _TIME_TO_CANCEL
            self._unsettled_until = max(self._unsettled_until, job.end + seconds)
        return job

    def reconnect(self, target: str, identity: str) -> None:
        with self._acting():
            self.sender.reconnect(target, identity)
        self._in_session.discard((target, identity))
        self.record(Reconnected(target, identity, self.clock.now()))

    def list_tools(self, experiment: Experiment, identity: str) -> None:
        with self._acting():
            self.sender.list_tools(experiment, identity)

    def hook(self, experiment: Experiment, hook: Hook) -> str:
        """Returns what went wrong, or ""."""
        if hook.undo:  # A hook that fails or is cut short may have done its work, so the undo is noted first.
            self.undos.append((experiment, Hook(hook.undo, hook.identity)))
        if failure := self.run_hook(hook.name, dict(self.plan.hooks)[hook.name], hook.identity):
            return f"the {hook.name} hook failed: {failure}"
        self.undos = [(owner, undo) for owner, undo in self.undos if owner is not experiment or undo.name != hook.name]
        if hook.name == "restart":  # The target has forgotten its sessions. The experiment renews its own.
            for target, identity in sorted(self._in_session - {(experiment.target, hook.identity)}):
                self.reconnect(target, identity)
        return ""

    def run_hook(self, name: str, action: Action, identity: str = "", **values: str) -> str:
        """Run any hook and record it. `values` fill further placeholders. Returns what went wrong, or ""."""
        start, failure = self.clock.now(), "it was cut short"
        try:
            with self._acting():
                values |= {"identity": identity, "run": self.run}
                failure = self.sender.run_hook(name, action, values, self.scrub)
        finally:
            self.record(HookRan(name, identity if names_identity(action) else "", start, self.clock.now(), not failure))
        return failure

    def undo(self, only: Experiment | None = None) -> list[str]:
        """Run the hooks that one experiment still owes, or that any does. Returns the failures."""
        owed = [(owner, hook) for owner, hook in reversed(self.undos) if only is None or only is owner]
        return [failure for owner, hook in owed if (failure := self.hook(owner, hook))]

    @contextmanager
    def _acting(self) -> Iterator[None]:
        self._under_way.append(start := self.clock.now())
        try:
            yield
        finally:
            self._under_way.remove(start)
            self._last_news = self.clock.now()

    def _is_quiet(self) -> bool:
        return self.clock.now() >= self._unsettled_until and self.sender.oldest_provider_call() is None

    def _advance_target(self, seconds: float) -> None:
        assert self.plan.hooks.advance_clock
        if failure := self.run_hook("advance_clock", self.plan.hooks.advance_clock, seconds=f"{seconds:.3f}"):
            raise ClockHookError(f"the advance_clock hook failed: {failure}")
        self.record(ClockSkipped(self.clock.now(), seconds))
        self.sender.move_clock(seconds)


def names_identity(action: Action) -> bool:
    return "{identity}" in action.model_dump_json()
