"""Which part of a history is complete enough to judge.

A missing record could be the admission that explains a rejection, so a gap could cause a false failure.
Where records may be missing, only experiments that had ended whole before the gap are kept.
"""

import math
from dataclasses import dataclass

from injflood.history import ExperimentEnded, History, Record, RunEnded, Scheduled, WorkerLost

Key = tuple[str, str]


@dataclass(frozen=True)
class Trust:
    records: list[Record]
    problems: dict[Key, str]
    """For each experiment that was due, by target and name: why it is not whole, or ""."""
    gaps: list[str]
    """What kept the run from ending as planned."""


def assess(history: History) -> Trust:
    ended = {(event.target, event.experiment): event for event in history.of(ExperimentEnded)}
    lost = history.of(WorkerLost)
    gaps = [f"worker {event.name} was lost: {event.reason}" for event in lost]
    good_until = min((event.at for event in lost), default=math.inf)
    finished = history.of(RunEnded)
    gaps += [f"the run was stopped: {event.stopped}" for event in finished if event.stopped]
    if not finished:
        gaps.append("the history has no end: the run was killed, or its disk was full")
    # A killed run leaves one cut-off line at the end. Damage anywhere else could hide anything.
    rows = 1 + len(history.records) + len(history.provider_calls) + len(history.events)
    if damaged := [line for line in history.damaged_lines if finished or line <= rows]:
        gaps.append(f"line {damaged[0]} of the history is damaged")
        good_until = -math.inf

    problems = {}
    for due in history.of(Scheduled):
        event = ended.get((due.target, due.experiment))
        if not event:
            problems[due.target, due.experiment] = gaps[0] if gaps else "it did not run"
        elif event.needed:
            problems[due.target, due.experiment] = event.problem or (gaps[0] if event.end > good_until else "")

    records = history.records
    if good_until < math.inf or not finished:
        whole = {key for key, problem in problems.items() if not problem}
        records = [record for record in records if not record.experiment or (record.target, record.experiment) in whole]
    return Trust(records, problems, gaps)
