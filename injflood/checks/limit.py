"""The checks that hold admissions and rejections against the declared limits, and name what went wrong."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from injflood.checks.findings import PASS, Finding
from injflood.checks.protocol import faulty_requests
from injflood.checks.quotas import Breach, Quotas, Reading
from injflood.checks.view import Claim, View, plural
from injflood.history import ANSWERED, ERROR, REJECTED, Record
from injflood.plan import Limit, format_duration

_NO_COINCIDENCE = 5
_AN_EDGE = 'run more windows with run.within, or declare align = "first-request" if that is so'
_A_CLEAN_WINDOW = "no window was free of set-up requests: add an [[identity]], or raise run.within"


@dataclass(frozen=True)
class Aspect:
    """One way for a limit to be wrong, with the experiment that exposes it."""

    id: str
    experiment: str
    expected: str
    holds: str
    likely: str
    rival: Reading | None = None
    """The defect as a model. The check passes only if the history rules it out."""
    steps: tuple[str, ...] = ()
    """A breach that these steps take part in is this check's. With none, only the rival can name one."""
    kinds: tuple[str, ...] = ("too-many",)
    anywhere: bool = False
    """The defect shows in other experiments as well, perhaps only there."""


def check_limits(view: View, quotas: Quotas) -> Iterator[Finding]:
    limit = view.plan.expect.tightest
    if not limit:
        return
    aspects = [aspect for aspect in _aspects(view, limit, quotas.reading) if aspect.experiment in view.problems]
    breaches = [breach for breach in quotas.breaches if not breach.doubt] or _eaten_by_replays(view, quotas, limit)
    cause = next((aspect for aspect in aspects if _explains(aspect, breaches, quotas)), None)
    suspects = [] if _is_miscounted(quotas, limit, breaches) else aspects
    owners = {id(breach): cause or _owner(view, breach, suspects, breaches) for breach in breaches}

    for kind in ("too-many", "too-few"):
        unowned = [breach for breach in breaches if breach.kind == kind and not owners[id(breach)]]
        yield _arithmetic(view, quotas, kind, unowned)
    for aspect in aspects:
        claim = view.claim(aspect.id, aspect.expected, aspect.experiment)
        owned = [breach for breach in breaches if owners[id(breach)] is aspect]
        if owned:
            breach = next((each for each in owned if each.experiment == aspect.experiment), owned[0])
            yield claim.fails(_describe(breach), aspect.likely, breach.proof, 0 if cause else 2)
            continue
        finding = _unbroken(view, quotas, aspect, claim, limit)
        # Buckets charge rejections in several ways, and one of them can look like no charge at all.
        if finding.verdict == PASS or (aspect.id, limit.algorithm) != ("limit.rejections", "token-bucket"):
            yield finding


def _aspects(view: View, limit: Limit, declared: Reading) -> Iterator[Aspect]:
    window = format_duration(limit.per)
    if view.plan.expect.replay and any(call.step != "first" for call in view.of("flood") if call.tag in view.copies):
        yield Aspect(
            "replay.no-slot",
            "flood",
            f"{limit.capacity} distinct requests are admitted: duplicates take no slot",
            "more requests were answered than the limit has slots for",
            "the limiter counts a duplicate before, or although, the store answers it",
            replace(declared, replays_take_slots=True),
            anywhere=True,
        )
    yield Aspect(
        "limit.neighbour",
        "neighbour",
        "identities share one quota" if limit.is_shared else "a neighbour is served while one identity floods",
        "the neighbour drew on the same quota" if limit.is_shared else "the neighbour was served",
        "each identity has a quota of its own" if limit.is_shared else "the identities share one bucket",
        declared.changed(limit, scope=["identity"] if limit.is_shared else ["global"]),
        anywhere=not limit.is_shared,
    )
    yield Aspect(
        "limit.tools",
        "other-tool",
        "another tool is served while one is flooded",
        "the other tool was served",
        "the tools share one bucket",
        declared.changed(limit, scope=[scope for scope in limit.scope if scope != "tool"] or ["global"]),
    )
    if limit.algorithm != "fixed-window":  # a fixed window forgets its rejections with everything else
        charged = limit.rejections_charged
        yield Aspect(
            "limit.rejections",
            "sustain",
            "a rejection takes a slot" if charged else "a rejection takes no slot: the quota recovers under retries",
            "retries kept the quota spent" if charged else "the quota recovered under retries",
            f"rejections are {'not ' * charged}charged. "
            f"If that is meant, set rejections_charged = {str(not charged).lower()}",
            declared.changed(limit, rejections_charged=not charged),
        )
    yield Aspect(
        "limit.window",
        "window-edge",
        f"no {window} holds more than {limit.requests} admissions, wherever it starts",
        "bursts on both sides of a window's edge shared one quota",
        "the limiter counts in fixed windows",
        declared.changed(limit, algorithm="fixed-window"),
    )
    yield Aspect(
        "limit.atomic",
        "race",
        f"at most {limit.capacity + limit.overshoot} of a crowd released together are admitted",
        "the rest of the crowd was rejected",
        "the limiter checks and counts in two steps",
        steps=("together",),
    )
    yield Aspect(
        "limit.survives-reconnect",
        "reconnect",
        "a spent quota stays spent on a new connection and session",
        "requests were still rejected after the reconnect",
        "the quota is kept in the connection or the session",
        replace(declared, reconnect_refills=True),
        steps=("reconnected",),
    )
    yield Aspect(
        "limit.shared",
        "spread",
        "connections and replicas draw on one quota",
        f"one quota held over many connections and {plural(len({c.replica for c in view.of('spread')}), 'URL')}",
        "each replica or worker process has a counter of its own",
        steps=("spread",),
    )
    yield Aspect(
        "limit.recovers",
        "recovery",
        f"a spent quota comes back as {limit} says, and no sooner",
        "it was refused early and served afterwards",
        "the window is not as long as declared, or the count never expires",
        steps=("early", "late"),
        kinds=("too-many", "too-few"),
    )


def _eaten_by_replays(view: View, quotas: Quotas, limit: Limit) -> list[Breach]:
    """Earlier traffic could explain a shortfall, but hardly one that leaves just the flood's first request."""
    alone = view.distinct_answers("flood") == 1 and limit.capacity >= _NO_COINCIDENCE
    answers = sum(call.outcome == ANSWERED for call in view.of("flood"))
    eaten = alone and answers >= limit.capacity and quotas.fits(replace(quotas.reading, replays_take_slots=True))
    return quotas.breaches if eaten else []


def _explains(aspect: Aspect, breaches: list[Breach], quotas: Quotas) -> bool:
    shown = any(aspect.anywhere or breach.experiment == aspect.experiment for breach in breaches)
    return bool(shown and aspect.rival and quotas.fits(aspect.rival))


def _is_miscounted(quotas: Quotas, limit: Limit, breaches: list[Breach]) -> bool:
    """Whether the count is wrong even one request at a time, or wrong by one throughout. Nothing finer shows then."""
    if any(breach.experiment == "boundary" for breach in breaches):
        return True
    return bool(breaches) and any(
        quotas.fits(
            quotas.reading.changed(limit, requests=limit.requests + error, burst=limit.burst and limit.burst + error)
        )
        for error in (1, -1)
        if min(limit.requests, limit.capacity) + error > 0
    )


def _owner(view: View, breach: Breach, aspects: list[Aspect], breaches: list[Breach]) -> Aspect | None:
    steps = {record.step for record in breach.proof if record.experiment == breach.experiment}
    for aspect in aspects:
        if aspect.experiment == breach.experiment and breach.kind in aspect.kinds and steps & set(aspect.steps):
            return aspect if view.is_whole("boundary") or aspect.rival or len(breaches) == 1 else None
    return None


def _describe(breach: Breach) -> str:
    return f"{breach.reason} ({breach.experiment or 'set-up'}, as {breach.proof[-1].identity})"


def _arithmetic(view: View, quotas: Quotas, kind: str, breaches: list[Breach]) -> Finding:
    limits = view.plan.expect.limit
    declared = " and ".join(map(str, limits))
    too_many = kind == "too-many"
    expected = f"no more than {declared} is admitted" if too_many else f"nothing under {declared} is rejected"
    claim = view.claim(f"limit.{kind}", expected)
    if breaches:
        breach = min(breaches, key=lambda each: (each.experiment != "boundary", len(each.proof)))
        simplest = breach.experiment == "boundary" or not view.is_whole("boundary")
        return claim.fails(_describe(breach), _likely(view, quotas, breach), breach.proof, 1 if simplest else 3)
    if explained := [breach for breach in quotas.breaches if breach.kind == kind and not breach.doubt]:
        return claim.undecided(_describe(explained[0]), "another failing check gives the cause")

    # A limit that no experiment was due to reach is listed as not tested.
    long_due = any(name.startswith("long-limit") for name in view.problems)
    errors = [_resolution(quotas, limit, too_many) for limit in limits]
    due = [e for e, limit in zip(errors, limits, strict=True) if e or long_due or limit is view.plan.expect.tightest]
    doubtful = [breach for breach in quotas.breaches if breach.doubt]
    if doubtful and not too_many and due != [1] * len(due):
        return claim.undecided(_describe(doubtful[0]), doubtful[0].doubt, doubtful[0].proof)
    if None in due:
        if too_many and any(_needs_an_edge(quotas, limit) for limit in limits):
            return claim.undecided("one too many was admitted, unless a window's edge fell inside the burst", _AN_EDGE)
        return claim.undecided("the run never showed where the limit is", _why_no_pressure(view))
    error = max(filter(None, due))
    if error > 1 and too_many and view.setups and not quotas.fits(replace(quotas.reading, listings_charged=True)):
        return claim.undecided("one too many was admitted, unless a cache answered a set-up request", _A_CLEAN_WINDOW)
    cast = len({call.identity for call in view.calls})
    sharpness = "exact to one request" if error == 1 else f"a limit off by {error} would have shown"
    return claim.holds(
        f"{plural(len(view.calls), 'request')} of {cast:,} identit{'y' if cast == 1 else 'ies'} fit; {sharpness}"
    )


def _resolution(quotas: Quotas, limit: Limit, too_many: bool) -> int | None:
    """One burst never pins down a window on the clock. It counts if it needs no edge inside it to be legal."""
    direction = 1 if too_many else -1
    error = quotas.resolution(limit, direction)
    if error == 1 or not limit.may_follow_clock:
        return error
    if too_many and not quotas.fits(quotas.reading.changed(limit, align="first-request")):
        return None if _needs_an_edge(quotas, limit) else error
    return quotas.resolution(limit, direction, anchored=True) or error


def _needs_an_edge(quotas: Quotas, limit: Limit) -> bool:
    anchored = (quotas.reading.changed(limit, align="first-request", requests=limit.requests + more) for more in (0, 1))
    return limit.may_follow_clock and list(map(quotas.fits, anchored)) == [False, True]


def _likely(view: View, quotas: Quotas, breach: Breach) -> str:
    limit = breach.stretch.limit
    if breach.kind == "too-many":
        if any(call.outcome == REJECTED for call in view.calls):
            return "the limit is higher than declared, or has another algorithm or scope"
        return "no limit is enforced on this path"
    if limit.counts == "calls" and view.setups and quotas.fits(quotas.reading.changed(limit, counts="all")):
        return 'set-up requests take slots too. If that is meant, set counts = "all"'
    return "the limit is lower than declared, or something else draws on the same quota"


def _why_no_pressure(view: View) -> str:
    if any(call.outcome == ERROR for call in faulty_requests(view)):
        return "some replies were errors that [refusal] does not match; see the notes"
    if not any(view.is_refused(call) for call in view.calls):
        return "nothing was rejected: raise flood.total or flood.rate"
    return "too many rejections may have had another cause, or too many replies were lost or slow"


def _unbroken(view: View, quotas: Quotas, aspect: Aspect, claim: Claim, limit: Limit) -> Finding:
    experiments = (aspect.experiment, "second-look") if aspect.id == "replay.no-slot" else (aspect.experiment,)
    judged = [
        name
        for name in experiments
        if view.of(name) and not any(name in (b.experiment, *b.spoils) for b in quotas.breaches)
    ]
    if not judged and view.of(aspect.experiment):
        doubt = next((breach.doubt for breach in quotas.breaches if breach.doubt), "")
        return claim.undecided(
            "its requests do not fit the declared limit", doubt or "another failing check gives the cause"
        )
    calls = view.of(aspect.experiment, *aspect.steps)
    refused = [call for call in calls if view.is_refused(call)]
    if aspect.id == "replay.no-slot":
        shown = quotas.rules_out(replace(quotas.reading, replays_are_admissions=True), *judged)
        if shown and view.provider_count("flood") is None:
            return claim.undecided("there is no count of provider calls", view.no_provider_counts("flood"))
    elif aspect.id == "limit.survives-reconnect":
        if refused and not view.has_new_link(refused[-1]):
            return claim.undecided("the host kept its connection or session", "make the trigger connect anew")
        shown = bool(aspect.rival and quotas.rules_out(aspect.rival, *judged)) or _set_up_refused(view, aspect)
    elif aspect.rival:
        shown = quotas.rules_out(aspect.rival, *judged) or _served_between_rejections(view, aspect, limit)
    else:
        shown = bool(refused or _set_up_refused(view, aspect)) and _recovered(view.of(aspect.experiment), aspect, limit)
    if not shown:
        return claim.undecided("a broken target could have given the same replies", _why_no_pressure(view))
    return claim.holds(aspect.holds)


def _served_between_rejections(view: View, aspect: Aspect, limit: Limit) -> bool:
    """One shared fixed window would have had to end after the first rejection and fill up again before the second."""
    if limit.algorithm != "fixed-window" or (limit.is_shared and aspect.id == "limit.neighbour"):
        return False
    steps = [list(calls) for _, calls in groupby(view.of(aspect.experiment), lambda call: call.step)]
    return any(
        between[0].step == aspect.experiment
        and all(call.outcome == ANSWERED for call in between)
        and len(between) < limit.capacity
        and all(map(view.is_refused, [before[-1], *after]))
        for before, between, after in zip(steps, steps[1:], steps[2:], strict=False)
    )


def _set_up_refused(view: View, aspect: Aspect) -> bool:
    """A limiter that charges for set-up requests refuses the new session itself."""
    return any(setup.experiment == aspect.experiment and setup.outcome == REJECTED for setup in view.setups)


def _recovered(calls: list[Record], aspect: Aspect, limit: Limit) -> bool:
    return aspect.id != "limit.recovers" or sum(call.outcome == ANSWERED for call in calls) > limit.capacity
