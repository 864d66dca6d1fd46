"""A queue behind a smooth bucket must drain at the bucket's rate.

A request that waited is two ops: a rejection at the last instant at which it was surely still waiting, and an
admission that starts just after it. Taken one by one, each may be a little late. But that must not add up.
"""

from bisect import bisect_left, bisect_right

from .model import TIE, Policy, Row, Violation, seconds, violation
from .timeline import DONE, Group, Timeline
from .token_bucket import slowest

JUST_AFTER = 10 * TIE
"""Enough that the request's own slot cannot explain its wait."""
LATENESS = 0.03
"""How much longer than the time for a token a timer may take over each request, as a share of it."""


def drains_too_slowly(policy: Policy, timeline: Timeline) -> Violation | None:
    waits = {op[0] + JUST_AFTER: op for op in timeline.rejected if op[0] == op[1]}
    refill = slowest(policy)[0] * (1 + LATENESS)
    unknown = Group(timeline.maybe)
    run: list[Row] = []
    for op in sorted(timeline.admitted.ops, key=DONE):
        if not run or op[0] not in waits:
            run = [op]
            continue
        begun = bisect_right(unknown.sent, op[0])
        others = begun - bisect_left(unknown.done, run[0][0])
        due = run[0][1] + (len(run) + others) * refill
        if others and unknown.sent[begun - 1] > due - refill:  # The bucket may have been idle until that one came.
            run = [op]
            continue
        if op[0] > due + TIE:
            pace = (op[1] - run[0][1]) / len(run)
            reason = (
                f"the queue let a request go every {seconds(pace)}, where the bucket gains a token every "
                f"{seconds(policy.per / policy.requests)}"
            )
            return violation("too-few", [*run, op, waits[op[0]]], reason)
        run = [op] if op[1] < due - others * refill else [*run, op]
    return None
