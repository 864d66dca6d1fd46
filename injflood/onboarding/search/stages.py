"""The stages of a search, in an order in which none spoils the next."""

from collections.abc import Callable
from contextlib import suppress

from injflood.onboarding.search.breaker import find_breaker, read_openings
from injflood.onboarding.search.found import Found
from injflood.onboarding.search.limit import LimitSearch
from injflood.onboarding.search.link import Link, StopError
from injflood.onboarding.search.replay import find_replay, find_ttl
from injflood.onboarding.search.rounding import roundest
from injflood.onboarding.search.scope import find_counts, find_sharing
from injflood.onboarding.search.trial import Trial

_KEPT_FOR_REPLAY = 30
_KEPT_FOR_SESSIONS = 8  # what opening and ending them takes is known only afterwards


def search(
    link: Link, requests: int, seconds: float, tick: float = 0.002, say: Callable[[str], None] = lambda text: None
) -> Found:
    """Never more than that many requests and seconds. Ctrl-C ends it with what is known by then."""
    start, found = link.now(), Found(has_sessions=link.has_sessions)
    reserve = _KEPT_FOR_SESSIONS * link.has_sessions
    trial = Trial(link, requests - reserve, seconds, tick)
    limit = LimitSearch(trial)
    try:
        _run_stages(trial, limit, found, say)
    except StopError as stop:
        found.stopped = str(stop)
    except KeyboardInterrupt:
        found.stopped = "it was interrupted"
    trial.leave()
    _conclude(trial, limit, found)
    if limit.fits and not trial.breaker_is_open and not found.unexplained_refusals:
        if found.stopped != "it was interrupted":
            say("waiting until the quota is whole again")
            with suppress(StopError, KeyboardInterrupt):
                limit.rest()
        found.wait = max(0.0, trial.last_done + limit.memory - link.now())
    found.requests, found.seconds = requests - reserve - trial.requests_left, link.now() - start
    return found


def _run_stages(trial: Trial, limit: LimitSearch, found: Found, say: Callable[[str], None]) -> None:
    say("looking for the limit")
    limit.run(max(1, trial.requests_left // 2, trial.requests_left - _KEPT_FOR_REPLAY))
    if limit.fits:
        say("trying what spends the quota, and who shares it")
        find_sharing(trial, limit, found)
        find_counts(trial, limit, found)
    elif trial.refusal:
        return
    say("sending duplicates")
    find_replay(trial, limit, found)
    if limit.fits:
        say("looking for a breaker")
        find_breaker(trial, limit, found)
    if found.replays and trial.uses_meter and not found.unexplained_refusals:
        say("waiting for stored answers to expire")
        find_ttl(trial, limit, found)


def _conclude(trial: Trial, limit: LimitSearch, found: Found) -> None:
    found.answered, found.uses_meter = trial.answered, trial.uses_meter
    found.refusal, found.recovered = trial.refusal, limit.recovered
    read_openings(trial, found)
    if limit.fits or (limit.recovered and found.stopped):
        limit.update()
    for fit in limit.fits:
        if not fit.spare and (rounded := roundest(fit, trial.ops)):
            found.limit = rounded
            found.fits = [fit, *(other for other in limit.fits if other is not fit)]
            return
    found.fits = limit.fits
