"""The names of the breakers' experiments, steps, checks and claims."""

from injflood.checks.trust import base_name
from injflood.checks.view import Effects
from injflood.plan import Breaker, Plan

READMISSION = "readmission"
UNDER_THRESHOLD = "under-threshold"
TRIP = "trip"
BREAKER_NEIGHBOUR = "breaker-neighbour"
BREAKER_REPLICA = "breaker-replica"
BREAKER_RECONNECT = "breaker-reconnect"
BREAKER_RESTART = "breaker-restart"
FAILED_PROBE = "probe"
COOLDOWN = "cooldown"
COOLDOWN_END = "cooldown-end"
COOLDOWN_GLANCE = "cooldown-glance"
HALF_OPEN = "half-open"
COUNT_RESET = "count-reset"
COUNT_KEPT = "count-kept"
COUNT_LAPSED = "count-lapsed"
CLEAR_COUNT = "clear-count"
_FAILURE = "failure-"
"""The experiments on the breaker that provider failures open have this before their names."""
_PROBING = (
    *(UNDER_THRESHOLD, TRIP, BREAKER_NEIGHBOUR, BREAKER_REPLICA, BREAKER_RECONNECT, BREAKER_RESTART, FAILED_PROBE),
    *(COOLDOWN, COOLDOWN_END, COOLDOWN_GLANCE, COUNT_RESET, COUNT_KEPT, COUNT_LAPSED),
)
PROBE_STEPS = frozenset(("probe", "confirm", "at-threshold", "storm", "meanwhile", "closed", "half-open"))
"""They ask whether the breaker is open, at a time when the limiter has room or has a code of its own."""

OPENS, NOT_EARLY, NEIGHBOUR, COOLS = "breaker.opens", "breaker.not-early", "breaker.neighbour", "breaker.cooldown"
SHARED, RECONNECT, RESTART = "breaker.shared", "breaker.survives-reconnect", "breaker.survives-restart"
HALF_OPENS, REOPENS = "breaker.half-open", "breaker.failed-probe"

EFFECTS = {
    **dict.fromkeys((UNDER_THRESHOLD, COUNT_RESET, COUNT_LAPSED, BREAKER_NEIGHBOUR), Effects(judges_refusals="probe")),
    **dict.fromkeys((COOLDOWN, COOLDOWN_END), Effects(judges_refusals="closed")),
    BREAKER_RECONNECT: Effects(step_with_new_sessions="storm"),
    BREAKER_RESTART: Effects(may_lose_state=True),
    **{
        _FAILURE + name: Effects(judges_refusals=True, causes_errors=True, may_lose_state=name == BREAKER_RESTART)
        for name in _PROBING
    },
}


def experiment_name(breaker: Breaker, name: str) -> str:
    return _FAILURE + name if breaker.counts_failures else name


def probing_experiments(breaker: Breaker, experiments: list[str]) -> dict[str, str]:
    """Those of a run's experiments that probe this breaker, each with its name without prefix or attempt."""
    own = {experiment_name(breaker, name): name for name in _PROBING}
    return {each: own[base_name(each)] for each in experiments if base_name(each) in own}


def claim_key(plan: Plan, breaker: Breaker, name: str) -> str:
    breakers = plan.expect.breakers
    number = f"[{breakers.index(breaker) + 1}]" if len(breakers) > 1 else ""
    return f"expect.breaker{number}.{name}"
