"""The large experiments: the headline flood, many identities at once, and the soak."""

from collections.abc import Iterator

from injflood.plan import Plan
from injflood.schedule.pace import Pace
from injflood.schedule.steps import Step
from injflood.schedule.writer import Draft, Writer

_TOTAL = 500
_DUPLICATE_SHARE = 0.4
_SECONDS = 5.0
_MANY_IDENTITIES = 100
_TENANTS_RATE = 500.0


def flood_draft() -> Draft:
    return Draft("flood", _flood, core=True, may_open_breaker=True)


def drafts(plan: Plan) -> Iterator[Draft]:
    names = tuple(identity.name for identity in plan.identities)
    limit = plan.expect.tightest
    if limit and not limit.is_shared and len(names) >= _MANY_IDENTITIES:
        yield Draft("every-identity", _every_identity, core=True, alone=True, cast=names)
    if plan.soak:
        yield Draft("soak", _soak, core=True, alone=True, cast=names[: plan.soak.identities])


def flood_size(plan: Plan) -> tuple[int, int, float]:
    """The total, how many of them are byte-identical, and the seconds that they take."""
    flood, limit = plan.flood, plan.expect.tightest
    duplicates = flood.duplicates
    if duplicates is None:
        duplicates = _DUPLICATE_SHARE if plan.expect.replay else 0
    if isinstance(duplicates, float):
        duplicates = round(duplicates * (flood.total or _TOTAL))
    total = flood.total or max(_TOTAL, duplicates + (2 * (limit.capacity + limit.overshoot) if limit else 0))
    seconds = min(_SECONDS, limit.memory / 2) if limit else _SECONDS
    return total, duplicates, total / flood.rate if flood.rate else flood.over or seconds


def _flood(write: Writer) -> Iterator[Step]:
    total, duplicates, seconds = flood_size(write.plan)
    copies = max(duplicates - 1, 0)
    distinct = total - 1 - copies
    # Most copies come early, where they would eat the slots. The rest come once the quota is spent,
    # and before a breaker can have opened.
    late = min(copies, max(1, copies // 10))
    filling = min(distinct, write.full) if write.plan.expect.limit else distinct
    yield write.send("first", body="duplicate")
    for label, count, body in (
        ("duplicates", copies - late, "duplicate"),
        ("fill", filling, ""),
        ("late-duplicates", late, "duplicate"),
        ("overflow", distinct - filling, ""),
    ):
        if count:
            yield write.send(label, count, body=body, pace=Pace(seconds * count / total))


def _every_identity(write: Writer) -> Iterator[Step]:
    each = write.full + 1
    count = each * len(write.identities)
    rate = max(write.plan.flood.rate or _TENANTS_RATE, 4 * each / write.limit.memory)
    yield write.send("each", count, identities=write.identities, run_length=each, pace=Pace(count / rate))


def _soak(write: Writer) -> Iterator[Step]:
    soak = write.plan.soak
    assert soak
    seconds = soak.duration / len(soak.shapes)
    for shape in soak.shapes:
        yield write.send(
            shape,
            max(1, round(seconds * soak.rate)),
            identities=write.identities,
            repeats=min(soak.duplicates, 0.99) if write.plan.expect.replay else 0.0,
            replicas=tuple(range(len(write.target.urls))),
            pace=Pace(seconds, shape, write.plan.run.seed),
        )
