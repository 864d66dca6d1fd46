"""Find the range in which a figure must lie, from a test of which values the history allows."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Final

from injflood.checks.findings import CONFIRMED, FAIL, PASS, REFUTED, UNCONFIRMED, ClaimResult, Finding

DURATION_ERROR: Final = 0.10
BUDGET_ERROR: Final = 0.02
MORE_EVIDENCE: Final = "clearer evidence: replies were lost or slow, or another control was in the way"
_FAR = 1000.0
_HALVINGS = 2

Bounds = tuple[float | None, float | None]
Excluded = Callable[[float], bool]
"""Whether a target with this value could not have given the history."""


def count_bounds(excluded: Excluded, fitting: int, refine: bool = True, above: int = 0) -> Bounds:
    """The lowest and the highest whole number that fit, given one that does.

    Without `refine`, it only tests whether they are `fitting` and at most `above` more, which is all a verdict needs.
    """
    if not refine:
        low = fitting if fitting == 1 or excluded(fitting - 1) else None
        return low, fitting + above if excluded(fitting + above + 1) else None

    def edge(direction: int) -> int | None:
        inside, step = fitting, 1
        while (outside := fitting + direction * step) > 0 and not excluded(outside):
            inside, step = outside, 4 * step
            if step > 16 * fitting:
                return None
        outside = max(outside, 0)
        while abs(outside - inside) > 1:
            middle = (inside + outside) // 2
            inside, outside = (inside, middle) if excluded(middle) else (middle, outside)
        return inside

    return edge(-1), edge(1)


def amount_bounds(excluded: Excluded, fitting: float, error: float, refine: bool = True) -> Bounds:
    """A value on either side of one that fits, which the history excludes. The first try is `error` away."""

    def edge(factors: Iterable[float]) -> float | None:
        inside = 1.0
        for outside in factors:
            if excluded(fitting * outside):
                for _ in range(_HALVINGS):
                    middle = (inside + outside) / 2
                    inside, outside = (inside, middle) if excluded(fitting * middle) else (middle, outside)
                return fitting * outside
            inside = outside
        return None

    # A hair inside the error, so that a figure which is wrong by just that much is excluded too.
    error *= 0.999
    if not refine:
        low, high = fitting * (1 - error), fitting * (1 + error)
        return low if excluded(low) else None, high if excluded(high) else None
    return edge((1 - error, 0.75, 0.5, 0.2, 0.05, 0.005)), edge((1 + error, 1.4, 2.5, 20.0))


def search(side: Callable[[float], int], declared: float, is_whole: bool) -> float | None:
    """A value that fits. `side` is 1 for one that is too low, -1 for one that is too high, and 0 if it fits."""
    direction = side(declared)
    if not direction:
        return None
    near, far = declared, declared * (_FAR**2 if direction > 0 and not is_whole else _FAR**direction)
    far = max(1, round(far)) if is_whole else far
    for value in (declared + direction, declared - direction) if is_whole else ():
        if value > 0 and not side(value):
            return value
    if side(far) == direction:
        return None
    fitting = None if side(far) else far
    for _ in range(24):
        middle = math.sqrt(near * far)
        middle = round(middle) if is_whole else middle
        if middle in (near, far) or (not is_whole and fitting and abs(math.log(far / near)) < 0.02):
            break
        if not (found := side(middle)) and not fitting:
            return middle
        fitting = fitting if found else middle
        near, far = (middle, far) if found == direction else (near, middle)
    return fitting


def measured(claim: ClaimResult, bounds: Bounds, error: float = 0.0, above: int = 0) -> ClaimResult:
    """Confirmed if the bounds are within `error` of the declared figure, as a share of it."""
    (low, high), figure = bounds, float(claim.declared)
    is_close = (
        low is not None and high is not None and figure * (1 - error) <= low <= high <= figure * (1 + error) + above
    )
    return settled(replace(claim, low=low, high=high), is_close)


def settled(claim: ClaimResult, is_confirmed: object, needs: str = MORE_EVIDENCE) -> ClaimResult:
    return replace(claim, status=CONFIRMED, why="") if is_confirmed else replace(claim, status=UNCONFIRMED, why=needs)


def refuted(claim: ClaimResult, check: str, bounds: Bounds = (None, None)) -> ClaimResult:
    return replace(claim, status=REFUTED, low=bounds[0], high=bounds[1], why="", checks=[check])


def resting_on(claim: ClaimResult, findings: Iterable[Finding]) -> ClaimResult:
    """For a claim that is no figure, and stands or falls with its checks."""
    own = [finding for finding in findings if finding.id in claim.checks]
    if failed := next((finding for finding in own if finding.verdict == FAIL), None):
        return refuted(claim, failed.id)
    return settled(claim, own and all(finding.verdict == PASS for finding in own))
