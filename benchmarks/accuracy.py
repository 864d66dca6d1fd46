"""How often the verdict is right in real runs: every planted defect, and sound targets under jitter on a busy CPU.

    uv run python -m benchmarks.accuracy [--runs 1] [--sound 15] [--jobs 4] [--only DEFECT,...] [--keep DIR]

Each is a complete `injflood run` against the reference target, whose clock hook skips the waits. Runs take the
channels in turn. benchmarks.simulator covers far more plans and faults, without the wire.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path

from benchmarks.defects import DEFECTS, TARGETS, plan_text

_SOUND = {
    "sliding-log, 20 a minute": ("thorough", "expect.limit.requests=20"),
    "fixed-window, 20 an hour": (
        "thorough",
        "expect.limit={algorithm='fixed-window', requests=20, per='1h'}",
        "expect.replay.ttl=2h",  # A stored rejection shows only if it outlasts the window.
    ),
    "sliding-counter, 20 a minute": ("thorough", "expect.limit={algorithm='sliding-counter', requests=20, per='1m'}"),
    "token-bucket, 20 an hour": ("thorough", "expect.limit={algorithm='token-bucket', requests=20, per='1h'}"),
    "cap and budget": ("spend",),
}
"""Each kind of sound target: its example plan, and what is changed in it."""
_MOST_JITTER = 0.1


@dataclass(frozen=True)
class Case:
    group: str
    """A defect, or a kind of sound target."""
    plan: str
    settings: tuple[str, ...]


@dataclass(frozen=True)
class Outcome:
    group: str
    target: str
    verdict: str
    first: str = ""
    """The first check that did not pass, or else the first claim that was not confirmed."""
    why: str = ""

    @property
    def is_right(self) -> bool:
        defect = DEFECTS.get(self.group)
        return (self.verdict, self.first) == ("fail", defect.check) if defect else self.verdict == "pass"

    @property
    def is_wrong(self) -> bool:
        return self.verdict in ("no report", "pass" if self.group in DEFECTS else "fail")


def sound_case(number: int) -> Case:
    group = list(_SOUND)[number % len(_SOUND)]
    plan, *settings = _SOUND[group]
    jitter = random.Random(number).uniform(0, _MOST_JITTER)
    return Case(group, plan, (*settings, f'reference.flags=["--jitter={jitter:.3f}"]'))


def play(keep: Path | None, seed: int, case: Case, target: str) -> Outcome:
    with tempfile.TemporaryDirectory() as scratch:
        plan, out = Path(scratch, "plan.toml"), Path(scratch, "out")
        plan.write_text(plan_text(case.plan, target))
        flags = [f"--set={setting}" for setting in (*case.settings, "metrics.listen=0")]
        command = [sys.executable, "-m", "injflood", "run", str(plan), f"--out={out}", f"--seed={seed}", *flags]
        ran = subprocess.run(command, capture_output=True, text=True, check=False)
        outcome = Outcome(case.group, target, "no report", why=ran.stderr[-300:])
        if (out / "report.json").exists():
            report = json.loads((out / "report.json").read_bytes())
            checks = [(each["id"], each["observed"]) for each in report["checks"] if each["verdict"] != "pass"]
            claims = [(each["key"], each["why"]) for each in report["claims"] if each["status"] != "confirmed"]
            outcome = Outcome(case.group, target, report["verdict"], *next(iter(checks + claims), ()))
        if keep and not outcome.is_right:
            shutil.copytree(scratch, keep / f"run-{seed}", dirs_exist_ok=True)
    print(f"run {seed}: {case.group} on {target}: {outcome.verdict} {outcome.first}", file=sys.stderr)
    return outcome


def print_tables(outcomes: list[Outcome]) -> None:
    groups: dict[str, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        defect = DEFECTS.get(outcome.group)
        groups[f"A defect under `{defect.check.partition('.')[0]}.`" if defect else f"Sound: {outcome.group}"].append(
            outcome
        )
    print("| Target | Runs | Pass | Inconclusive | Fail | Its own check first |\n|---|--:|--:|--:|--:|--:|")
    for name, its in groups.items():
        tally = Counter(outcome.verdict for outcome in its)
        named = sum(outcome.is_right for outcome in its) if its[0].group in DEFECTS else ""
        print(f"| {name} | {len(its)} | {tally['pass']} | {tally['inconclusive']} | {tally['fail']} | {named} |")
    if misses := [outcome for outcome in outcomes if not outcome.is_right]:
        print("\n| Miss | Channel | Verdict | First | Why |\n|---|---|---|---|---|")
        for miss in misses:
            print(f"| {miss.group} | {miss.target} | {miss.verdict} | `{miss.first}` | {miss.why} |")


def main(argv: list[str] | None = None) -> int:
    """1 if a defect passed, a sound target failed or a run gave no report."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=1, help="for each defect")
    parser.add_argument("--sound", type=int, default=15, help="runs of sound targets")
    parser.add_argument(
        "--jobs", type=int, default=2 * (os.cpu_count() or 1), help="runs at once, to keep the CPU busy"
    )
    parser.add_argument("--only", default=",".join(DEFECTS), help="defects, with commas between")
    parser.add_argument("--keep", type=Path, help="keep the folder of each run with a wrong or no verdict here")
    options = parser.parse_args(argv)
    names = [name for name in options.only.split(",") if name]
    if unknown := [name for name in names if name not in DEFECTS]:
        parser.error(f"--only names {unknown[0]!r}. Choose from {', '.join(DEFECTS)}.")

    cases = [sound_case(number) for number in range(options.sound)]
    for name in names:
        cases += [Case(name, DEFECTS[name].plan, (f"reference.defects={name}",))] * options.runs
    started, before = time.monotonic(), os.times()
    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = list(pool.map(partial(play, options.keep), range(len(cases)), cases, cycle(TARGETS)))
    print_tables(outcomes)
    seconds, after = time.monotonic() - started, os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    print(f"\n{len(outcomes)} runs in {seconds:.0f} s, with {cpu:.0f} CPU-seconds.")
    return int(any(outcome.is_wrong for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
