"""The claims that a plan's budgets make, and the names that their experiments and checks share."""

from collections.abc import Iterator

from injflood.checks.findings import ClaimResult
from injflood.checks.view import Effects
from injflood.plan import Budget, Plan
from injflood.plan.claims import MOST_BUDGETS

NAME = "budget"
CHECK, CROWD_CHECK = "limit.budget", "limit.budget-crowd"
EXPERIMENTS = "budget", "budget-window", "budget-crowd", "budget-shapes", "budget-batch"
AMOUNT, WINDOW, CROWD, SHAPES, BATCH = EXPERIMENTS
PROBE, TOGETHER, AFTERWARDS = "probe", "together", "afterwards"
POLL = "edge_probe"
"""A step's label ends in one of these if the checks treat it specially."""


def experiment_name(experiment: str, number: int) -> str:
    """The first budget's experiments have no number."""
    return f"{experiment}-{number}" if number > 1 else experiment


def declared(plan: Plan) -> Iterator[ClaimResult]:
    for number, budget in enumerate(plan.expect.budgets, 1):
        yield from claims_of(plan, budget, number).values()


def claims_of(plan: Plan, budget: Budget, number: int) -> dict[str, ClaimResult]:
    """By the name of the key, where "amount" stands for tokens or spend."""
    table = f"expect.budget[{number}]" if len(plan.expect.budgets) > 1 else "expect.budget"
    claims = {
        "amount": ClaimResult(key=f"{table}.{budget.unit}", declared=budget.amount, unit=budget.unit, checks=[CHECK]),
        "per": ClaimResult(key=f"{table}.per", declared=budget.per, unit="seconds", checks=[CHECK]),
        "algorithm": ClaimResult(key=f"{table}.algorithm", declared=budget.algorithm, checks=[CHECK]),
    }
    if len(plan.identities) > 1 or budget.scope == "global":
        claims["scope"] = ClaimResult(key=f"{table}.scope", declared=budget.scope, checks=[CHECK])
    cap = plan.expect.concurrency
    is_one_by_one = (
        cap and cap.requests == 1 and (cap.scope == "global" or budget.scope == "identity" or len(plan.identities) < 2)
    )
    if budget.overshoot != "unbounded" and not is_one_by_one:
        key = f"{table}.overshoot"
        claims["overshoot"] = ClaimResult(key=key, declared=budget.overshoot, unit=budget.unit, checks=[CROWD_CHECK])
    return claims


EFFECTS = {
    experiment_name(experiment, number): Effects(judges_refusals=True)
    for experiment in EXPERIMENTS
    for number in range(1, MOST_BUDGETS + 1)
}
