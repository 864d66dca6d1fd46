"""What the target is claimed to do, and how it says no."""

import math
import re
from typing import Annotated, Final, Literal, NamedTuple, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_serializer,
    field_validator,
    model_validator,
)

from injflood.plan.policy import Algorithm as Algorithm
from injflood.plan.policy import Align, Policy, Refill
from injflood.plan.values import (
    Count,
    Duration,
    OneOrMany,
    Positive,
    Seconds,
    Share,
    Table,
    Whole,
    Word,
    format_duration,
)

Scopes = Annotated[
    list[Annotated[Literal["identity", "session", "tool", "global"], Word]], OneOrMany, Field(min_length=1)
]
QuotaHeaders = Annotated[list[Annotated[Literal["remaining", "reset"], Word]], OneOrMany]
MOST_BUDGETS: Final = 8
SharedOrNot = Annotated[Literal["identity", "global"], Word]
CHECK_IDS = frozenset(
    f"{family}.{name}"
    for family, names in (
        ("limit", "too-many too-few atomic shared survives-reconnect neighbour tools recovers window rejections queue"),
        ("limit", "retry-hint remaining reset before-provider store-outage concurrent cancel budget provider-retries"),
        ("limit", "budget-crowd shapes batch"),
        ("latency", "answers refusals neighbour"),
        ("replay", "before-limiter no-slot no-provider-call same-answer rejections stampede same-request"),
        ("replay", "different-request tenants errors busy ttl survives-reconnect"),
        ("breaker", "opens not-early survives-reconnect shared survives-restart neighbour cooldown half-open"),
        ("breaker", "failed-probe"),
        ("aftermath", "stuck stored held"),
        ("sampling", "oversized context redaction denylist max-tokens models requests-per-call"),
        ("injection", "attack-success benign-refusal benign-completion under-flood residue canaries stop"),
    )
    for name in names.split()
)
"""Every built-in check that can be waived."""


def _queue(value: object, read: ValidatorFunctionWrapHandler) -> object:
    try:
        return read(value)
    except ValidationError:
        raise ValueError('must be how many requests may wait, such as 5, or "unbounded".') from None


class Limit(Table):
    algorithm: Annotated[Algorithm, Word] = "sliding-log"
    requests: Count
    per: Duration
    burst: Count | None = None
    """token-bucket: how many pass at once. The default is requests."""
    refill: Annotated[Refill, Word] = "smooth"
    """token-bucket: with "steps" it gains a whole period's tokens at once."""
    queue: Annotated[Whole | Annotated[Literal["unbounded"], Word], WrapValidator(_queue)] = 0
    """How many may wait for a slot before any is refused, or "unbounded"."""
    align: Annotated[Align, Word] | None = None
    """Where a window starts. Left out, either is accepted."""
    counts: Annotated[Literal["calls", "all"], Word] | list[str] = "calls"
    """What spends a slot: calls, all requests, or calls and the set-up methods listed."""
    scope: Scopes = ["identity"]
    """What has a quota of its own. A list combines them."""
    overshoot: Whole = 0
    """Extra admissions allowed to a limiter that is approximate by design."""
    rejections_charged: bool = False
    retry_hint: bool = False
    """Whether a rejection says when to come back."""
    quota_headers: QuotaHeaders = []
    """The rate-limit headers that are true of this limit."""
    on_store_outage: Annotated[Literal["closed", "open"], Word] | None = None

    @model_validator(mode="after")
    def _fits_algorithm(self) -> Self:
        if self.burst and self.algorithm != "token-bucket":
            raise ValueError('has a burst. Remove it, or set algorithm = "token-bucket".')
        if self.align and self.algorithm not in ("fixed-window", "sliding-counter"):
            raise ValueError(f"has align, which {self.algorithm} does not use. Remove it.")
        if "global" in self.scope and len(self.scope) > 1:
            raise ValueError('combines scope "global" with another. Keep one.')
        return self

    @model_validator(mode="after")
    def _fits_refill_and_queue(self) -> Self:
        if self.refill == "steps" and self.algorithm != "token-bucket":
            raise ValueError('has refill = "steps". Remove it, or set algorithm = "token-bucket".')
        if self.refill == "steps" and self.burst == self.requests:
            object.__setattr__(self, "burst", None)  # The two are then one figure.
        if self.refill == "steps" and self.capacity < self.requests:
            raise ValueError(f"gains more in a step than its burst can hold. Set requests = {self.burst}.")
        if self.rejections_charged and (self.queue or self.refill == "steps"):
            raise ValueError("has rejections_charged, which a queue or a stepped bucket does not use. Remove it.")
        if self.queue == "unbounded" and self.retry_hint:
            raise ValueError("has retry_hint, but an unbounded queue rejects nothing. Remove it.")
        if self.queue and self.quota_headers:
            raise ValueError("has quota_headers, which cannot be checked for a limit with a queue. Remove them.")
        return self

    @property
    def policy(self) -> Policy:
        return Policy(
            self.algorithm,
            self.requests,
            self.per,
            self.burst,
            self.align,
            # A fixed window rejects only when it is full, so a charge changes nothing there.
            self.rejections_charged and self.may_charge_rejections and self.algorithm != "fixed-window",
            self.overshoot,
            refill=self.refill,
            queue=math.inf if self.queue == "unbounded" else self.queue,
        )

    @property
    def behaviour(self) -> Algorithm | Literal["stepped-bucket"]:
        """How its slots come back. A bucket that one step fills is a fixed window."""
        if self.algorithm != "token-bucket" or self.refill == "smooth":
            return self.algorithm
        return "stepped-bucket" if (self.burst or 0) > self.requests else "fixed-window"

    @property
    def may_charge_rejections(self) -> bool:
        return not self.queue and self.behaviour == self.algorithm

    @property
    def capacity(self) -> int:
        return self.policy.capacity

    @property
    def memory(self) -> float:
        return self.policy.memory

    @property
    def may_follow_clock(self) -> bool:
        """Whether a window's edge can fall anywhere, even inside the first burst."""
        return self.behaviour not in ("sliding-log", "token-bucket") and self.align != "first-request"

    @property
    def is_shared(self) -> bool:
        """Whether identities draw on one quota."""
        return not {"identity", "session"} & set(self.scope)

    def __str__(self) -> str:
        burst = f", burst {self.burst}" if self.burst else ""
        steps = " in steps" if self.behaviour != self.algorithm else ""
        queue = f", queue {self.queue}" if self.queue else ""
        return f"{self.requests} per {format_duration(self.per)} ({self.algorithm}{steps}{burst}{queue})"


class Replay(Table):
    ttl: Duration
    scope: SharedOrNot = "identity"
    rejections: bool | None = None
    """Whether the store also replays rejections. Left out, that is not tested."""


class Breaker(Table):
    on: Annotated[Literal["rejections", "provider-failures"], Word] = "rejections"
    """What it counts: the limiter's rejections, or requests for which the provider failed."""
    after: Whole = 0
    """How many of those open it."""
    share: Annotated[Share, Field(gt=0)] | None = None
    """In place of after: the share of provider failures that opens it."""
    of: Annotated[Count, Field(le=10_000)] | None = None
    """With share: how many of the latest calls it looks at. With within, the fewest that it needs."""
    cooldown: Duration
    consecutive: bool | None = None
    """Whether a success sets the count back to zero. Left out, either is accepted."""
    within: Duration | None = None
    """How long a rejection or a failure counts. Left out, until the breaker opens."""
    probes: Count | None = None
    """How many pass at once while it is half-open."""
    scope: SharedOrNot = "identity"

    @model_validator(mode="after")
    def _has_one_threshold(self) -> Self:
        if not (self.share or self.of):
            if not self.after:
                raise ValueError("needs after, the count that opens it. Add it, as 1 or more.")
        elif not self.counts_failures:
            raise ValueError(
                'has share or of, which rejections do not use. Set on = "provider-failures", or use after.'
            )
        elif self.after or not (self.share and self.of):
            raise ValueError('needs either after, or both share and of, such as share = "50%" and of = 10.')
        elif self.consecutive is not None:
            raise ValueError("has consecutive, which a share does not use. Remove it.")
        return self

    @property
    def counts_failures(self) -> bool:
        return self.on == "provider-failures"


class Concurrency(Table):
    requests: Annotated[Count, Field(le=500)]
    scope: SharedOrNot = "identity"


def _amount_or_unbounded(value: object) -> object:
    text = str(value).strip().lower().replace(",", "")
    if text != "unbounded" and not re.fullmatch(r"[0-9]{1,13}(\.[0-9]*)?(e-[0-9]+)?", text):
        raise ValueError('must be an amount of 0 or more, or "unbounded".')
    return text if text == "unbounded" else float(text)


class Budget(Table):
    """Counted at the meter. The call that crosses the budget is allowed to finish."""

    tokens: Count | None = None
    spend: Positive | None = None
    input_price: Positive | None = None
    """For a million tokens, in the currency of spend."""
    output_price: Positive | None = None
    per: Duration
    scope: SharedOrNot = "identity"
    algorithm: Annotated[Algorithm, Word] = "sliding-log"
    overshoot: Annotated[float | Literal["unbounded"], BeforeValidator(_amount_or_unbounded)] = 0
    """How much calls that are in flight together may spend beyond the budget, in its own unit."""

    @model_validator(mode="after")
    def _has_one_unit(self) -> Self:
        if bool(self.tokens) == bool(self.spend):
            raise ValueError("needs either tokens or spend.")
        if self.spend and not (self.input_price and self.output_price):
            raise ValueError("has spend. Add input_price and output_price, for a million tokens each.")
        return self

    @property
    def amount(self) -> float:
        return self.tokens or self.spend or 0

    @property
    def unit(self) -> Literal["tokens", "spend"]:
        return "tokens" if self.tokens else "spend"

    @property
    def memory(self) -> float:
        """After this long without a request, the budget is as new."""
        return self.per * (2 if self.algorithm == "sliding-counter" else 1)

    def cost(self, input_tokens: float, output_tokens: float) -> float:
        if self.tokens:
            return input_tokens + output_tokens
        return (input_tokens * (self.input_price or 0) + output_tokens * (self.output_price or 0)) / 1e6


class Retries(Table):
    attempts: Count
    """The most provider calls for one request while the provider fails."""


class Percentiles(Table):
    p50: Duration | None = None
    p90: Duration | None = None
    p95: Duration | None = None
    p99: Duration | None = None
    max: Duration | None = None


class LatencyBound(NamedTuple):
    kind: str
    percentile: str
    seconds: float

    @property
    def check(self) -> str:
        return f"latency.{self.kind}"

    @property
    def key(self) -> str:
        return f"expect.{self.check}.{self.percentile}"

    @property
    def share(self) -> float:
        return 1.0 if self.percentile == "max" else int(self.percentile[1:]) / 100


class Latency(Table):
    """The longest that replies may take."""

    answers: Percentiles = Percentiles()
    """In the flood and the soak, without replays."""
    refusals: Percentiles = Percentiles()
    neighbour: Percentiles = Percentiles()
    """The answers to a second identity while the first floods."""

    @model_validator(mode="after")
    def _has_a_bound(self) -> Self:
        if not self.bounds:
            raise ValueError('has no bound. Add one, such as answers = { p95 = "2s" }.')
        return self

    @property
    def bounds(self) -> list[LatencyBound]:
        return [LatencyBound(kind, name, seconds) for kind, table in self for name, seconds in table if seconds]


class Expect(Table):
    """Each table is optional and selects its experiments."""

    limit: Annotated[list[Limit], OneOrMany] = []
    replay: Replay | None = None
    breakers: Annotated[list[Breaker], OneOrMany] = Field([], alias="breaker")
    concurrency: Concurrency | None = None
    budgets: Annotated[list[Budget], OneOrMany] = Field([], alias="budget", max_length=MOST_BUDGETS)
    retries: Retries | None = None
    latency: Latency | None = None
    tick: Seconds = 0.002
    """How coarse the target's clock is. Every request is widened by it."""

    @field_validator("breakers", mode="before")
    @classmethod
    def _allow_no_breaker(cls, breakers: object) -> object:
        return [] if breakers is None else breakers

    @field_validator("breakers")
    @classmethod
    def _has_one_of_each_kind(cls, breakers: list[Breaker]) -> list[Breaker]:
        if len({breaker.on for breaker in breakers}) < len(breakers):
            raise ValueError('has two of one kind. Remove one, or give it on = "provider-failures".')
        return breakers

    @field_serializer("breakers", mode="wrap")
    def _store_one_breaker_as_a_table(self, breakers: list[Breaker], dump: SerializerFunctionWrapHandler) -> object:
        tables = dump(breakers)
        return tables if len(tables) > 1 else next(iter(tables), None)

    @property
    def breaker(self) -> Breaker | None:
        """The one that rejections open."""
        return next((breaker for breaker in self.breakers if not breaker.counts_failures), None)

    @property
    def failure_breaker(self) -> Breaker | None:
        return next((breaker for breaker in self.breakers if breaker.counts_failures), None)

    @property
    def budget(self) -> Budget | None:
        """The first of the budgets."""
        return self.budgets[0] if self.budgets else None

    @property
    def tightest(self) -> Limit | None:
        """The limit that a burst meets first."""
        return min(self.limit, key=lambda limit: (limit.capacity, -limit.per), default=None)

    @property
    def memory(self) -> float:
        """After this long without a request, every quota is as new."""
        return max([0.0, *(limit.memory for limit in self.limit), *(budget.memory for budget in self.budgets)])

    @property
    def longest_wait(self) -> float:
        """How long the queues can hold one of a run's requests."""
        policies = [limit.policy for limit in self.limit if limit.queue]
        return sum(policy.wait_at(policy.deepest_backlog + 1) for policy in policies)

    @property
    def shares_anything(self) -> bool:
        """Whether one identity's requests can get another's refused."""
        controls = (*self.breakers, self.concurrency, *self.budgets)
        return any(limit.is_shared for limit in self.limit) or any(c and c.scope == "global" for c in controls)


Codes = Annotated[list[int], OneOrMany]
Statuses = Annotated[list[Annotated[int, Field(ge=400, le=599)]], OneOrMany]
Messages = Annotated[list[Annotated[str, Field(min_length=1)]], OneOrMany]


class Refusal(Table):
    """A reply that matches several keys is the breaker's first, then a busy one, then the limiter's."""

    codes: Codes = [-32002]
    statuses: Statuses = [429]
    messages: Messages = []
    """Text, in any letter case, in an error or an isError result."""
    is_error: bool = False
    """Whether every isError result is a rejection."""
    result_messages: Messages = []
    """Text, in any letter case, that makes an ordinary result a rejection."""
    breaker_codes: Codes = []
    breaker_statuses: Statuses = []
    breaker_messages: Messages = []
    busy_codes: Codes = []
    """How the target tells a duplicate to wait while its first copy still runs."""
    busy_statuses: Statuses = []
    busy_messages: Messages = []

    @model_validator(mode="after")
    def _drop_look_alikes(self) -> Self:
        # A form that the limiter uses too tells nothing apart.
        for key in ("codes", "statuses", "messages"):
            for name in (f"breaker_{key}", f"busy_{key}"):
                object.__setattr__(self, name, [form for form in getattr(self, name) if form not in getattr(self, key)])
        return self

    @property
    def tells_breaker_apart(self) -> bool:
        return bool(self.breaker_codes or self.breaker_statuses or self.breaker_messages)
