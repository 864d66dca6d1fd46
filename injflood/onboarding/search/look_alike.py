"""Measure a breaker that refuses as the limiter does. It shows only when a rested limiter is refused."""

from injflood.checks.limiters import ADMITTED, REJECTED
from injflood.onboarding.search.found import Found
from injflood.onboarding.search.rounding import Bounds
from injflood.onboarding.search.trial import Trial

_GROWTH = 1.1
_POLLS = 8
_FIRST_TRY = 16


class LookAlike:
    def __init__(self, trial: Trial, memory: float, found: Found) -> None:
        self._trial, self._memory, self._found = trial, memory, found
        self._cooldown = Bounds(0.0)

    def measure(self) -> None:
        """Bisect the threshold. Rejections are taken to add up until it opens, and the last step tests that."""
        self._wait_until_closed(self._trial.last_done)
        safe, opens, counted = 0, self._found.rejections_tried, 0
        while opens - safe > 1:
            middle = min((safe + opens) // 2, 2 * safe + _FIRST_TRY)
            if self._opens_after(middle - counted):
                opens, counted = middle, 0
            else:
                safe = counted = middle
        if (counted == safe or not self._opens_after(safe - counted)) and self._opens_after(1, timed=True):
            # Once more from a count of zero, in one go, as a run does it.
            found = self._found
            found.breaker_confirmed = self._opens_after(opens, timed=True)
            found.breaker_after, found.cooldown = opens, self._cooldown
            found.unexplained_refusals = not found.breaker_confirmed

    def _opens_after(self, rejections: int, timed: bool = False) -> bool:
        """`timed` says that the last of them must be the one that opens it."""
        trial, asked = self._trial, 0.0
        while rejections > 0:
            asked = trial.link.now()
            rejections -= trial.send().count(REJECTED)
        last = trial.last_done
        trial.rest(self._memory)
        if trial.send() == [ADMITTED]:
            return False
        seen = self._wait_until_closed(last)
        if timed:
            low, high = self._cooldown
            self._cooldown = Bounds(max(low, seen.low), min(high, seen.high + last - asked))
        return True

    def _wait_until_closed(self, since: float) -> Bounds:
        trial, (low, high) = self._trial, self._cooldown
        refused = trial.last_done - since
        while True:
            step = (high - low) / _POLLS if refused < high < float("inf") else max(refused * (_GROWTH - 1), 0.05)
            trial.wait_until(since + max(low, refused + step))
            asked = trial.link.now() - since
            if trial.send() == [ADMITTED]:
                return Bounds(refused, trial.last_done - since)
            refused = asked
