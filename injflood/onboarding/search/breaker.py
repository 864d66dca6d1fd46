"""Whether rejections open a breaker, and after how many."""

from injflood.checks.limiters import REJECTED
from injflood.onboarding.search.fitting import may_fit
from injflood.onboarding.search.found import Found
from injflood.onboarding.search.limit import LimitSearch
from injflood.onboarding.search.look_alike import LookAlike
from injflood.onboarding.search.trial import Trial

_MOST_REJECTIONS = 1000  # about as many as a run causes
_SHARE_OF_BUDGET = 0.6


def find_breaker(trial: Trial, limit: LimitSearch, found: Found) -> None:
    start, fit = len(trial.ops), limit.fits[0]
    most = _affordable(trial)
    if fit.is_bucket and fit.model.charged:  # each one is a debt that must be waited out
        most = min(most, 3 * fit.capacity + 10, int(trial.seconds_left / 4 / fit.high))
    if _trip(trial, found, most):
        # Only from a breaker that has just closed is the count known to start at zero.
        if trial.seconds_left > 1.1 * trial.cooldown.high + limit.memory:
            found.breaker_confirmed = _trip(trial, found, _affordable(trial))
        return
    limit.rest()
    trial.drain(most=1)
    if not may_fit(fit, trial.ops):
        found.unexplained_refusals = True
        try:
            LookAlike(trial, fit.memory(trial.ops[:start]), found).measure()
        finally:
            del trial.ops[start:]  # nothing says which of these refusals were the limiter's


def _affordable(trial: Trial) -> int:
    return min(_MOST_REJECTIONS, int(_SHARE_OF_BUDGET * trial.requests_left))


def _trip(trial: Trial, found: Found, most: int) -> bool:
    openings, sent = len(trial.openings), 0
    while len(trial.openings) == openings and sent < most:
        kinds = trial.send()
        sent += len(kinds)
        if REJECTED not in kinds:
            sent += trial.drain(most=most - sent)
        found.rejections_tried = max(found.rejections_tried, trial.rejections)
    return len(trial.openings) > openings


def read_openings(trial: Trial, found: Found) -> None:
    if not trial.openings:
        return
    *earlier, last = trial.openings
    found.rejections_left = trial.rejections
    found.breaker_refusal, found.cooldown = trial.breaker_refusal, trial.cooldown
    # If more rejections were once tolerated, something sets their count back.
    found.breaker_consecutive = any(
        before.rejections > last.rejections and before.in_a_row == last.in_a_row for before in earlier[-1:]
    )
    found.breaker_after = last.in_a_row if found.breaker_consecutive else last.rejections
