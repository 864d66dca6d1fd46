"""How often the verdict is right: every planted defect, and sound targets under jitter on a busy CPU.

    uv run python -m benchmarks.accuracy [--runs 20] [--sound 200] [--jobs 20] [--only DEFECT,...] [--keep DIR]

Each run is a whole `injflood run` with every experiment of its plan. Runs take the channels in turn.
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
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from benchmarks.batch import Batch
from benchmarks.defects import DEFECTS, TARGETS

_SOUND = ("sliding-log", "fixed-window", "sliding-counter", "token-bucket", "cap and budget")
_STAGGER = 2.0
_MOST_JITTER = 0.2


@dataclass(frozen=True)
class Outcome:
    group: str
    """A defect, or a kind of sound target."""
    verdict: str
    first: str
    why: str

    @property
    def is_right(self) -> bool:
        defect = DEFECTS.get(self.group)
        return (self.verdict, self.first) == ("fail", defect.check) if defect else self.verdict == "pass"


def sound_batch(number: int, runs: int) -> Batch:
    jitter = f'reference.flags=["--jitter={random.Random(number).uniform(0, _MOST_JITTER):.3f}"]'
    kind = _SOUND[number % len(_SOUND)]
    if kind == "cap and budget":
        return Batch(kind, "spend", [jitter], number * len(TARGETS), runs)
    shorter = ["expect.limit.per=3s"] * (kind == "sliding-counter")  # it remembers for two windows
    return Batch(kind, "thorough", [jitter, f"expect.limit.algorithm={kind}", *shorter], number * len(TARGETS), runs)


def in_batches(runs: int) -> list[int]:
    return [min(len(TARGETS), runs - first) for first in range(0, runs, len(TARGETS))]


def play(batch: Batch, keep: Path | None) -> list[Outcome]:
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-m", "benchmarks.batch", scratch, json.dumps(batch)], check=True)
        for run in sorted(Path(scratch).glob("run-*")):
            outcome = Outcome(batch.group, "no report", "", (run / "output.txt").read_text()[-300:])
            if (run / "out" / "report.json").exists():
                report = json.loads((run / "out" / "report.json").read_bytes())
                first = report["checks"][0]
                outcome = Outcome(
                    batch.group, report["verdict"], first["id"], f"{first['observed']}; {first['likely']}"
                )
            if not outcome.is_right:
                print(run.name, outcome, file=sys.stderr)
                if keep:
                    shutil.copytree(run, keep / f"{batch.group}-{run.name}".replace(" ", "-"), dirs_exist_ok=True)
            outcomes.append(outcome)
    return outcomes


def print_tables(outcomes: list[Outcome]) -> None:
    groups: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(outcome.group, []).append(outcome)
    print("| Defect | Its check | Runs | Failed | Its check first |\n|---|---|--:|--:|--:|")
    for name in filter(groups.__contains__, DEFECTS):
        failed, right = sum(o.verdict == "fail" for o in groups[name]), sum(o.is_right for o in groups[name])
        print(f"| `{name}` | `{DEFECTS[name].check}` | {len(groups[name])} | {failed} | {right} |")
    print("\n| Sound target | Runs | Pass | Inconclusive | Fail |\n|---|--:|--:|--:|--:|")
    sound = {name: groups[name] for name in sorted(groups) if name not in DEFECTS}
    for name, its in {**sound, "All": [outcome for outcome in outcomes if outcome.group in sound]}.items():
        tally = Counter(outcome.verdict for outcome in its)
        print(f"| {name} | {len(its)} | {tally['pass']} | {tally['inconclusive']} | {tally['fail']} |")
    for (first, why), count in Counter(
        (o.first, o.why) for its in sound.values() for o in its if not o.is_right
    ).items():
        print(f"\n{count} × `{first}`: {why}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=20, help="for each defect")
    parser.add_argument("--sound", type=int, default=200, help="runs of sound targets")
    parser.add_argument(
        "--jobs", type=int, default=10 * (os.cpu_count() or 1), help="runs at once; they keep the CPU busy"
    )
    parser.add_argument("--only", default=",".join(DEFECTS), help="defects, with commas between")
    parser.add_argument("--keep", type=Path, help="keep the folder of each run with a wrong or no verdict here")
    options = parser.parse_args()

    batches = [sound_batch(number, runs) for number, runs in enumerate(in_batches(options.sound))] + [
        Batch(name, DEFECTS[name].plan, [f"reference.defects={name}"], offset + number * len(TARGETS), runs)
        for offset, name in enumerate(options.only.split(","))
        for number, runs in enumerate(in_batches(options.runs))
    ]
    random.Random(0).shuffle(batches)
    started, before = time.monotonic(), os.times()
    with ThreadPoolExecutor(options.jobs) as pool:
        futures = []
        for batch in batches:
            futures.append(pool.submit(play, batch, options.keep))
            time.sleep(_STAGGER if len(futures) < options.jobs else 0)
        for done, _ in enumerate(as_completed(futures), 1):
            if done % 20 == 0:
                print(f"{done} of {len(futures)} batches, {time.monotonic() - started:.0f} s", file=sys.stderr)
    outcomes = [outcome for future in futures for outcome in future.result()]
    print_tables(outcomes)
    seconds, after = time.monotonic() - started, os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    print(f"\n{len(outcomes)} runs, {seconds / 60:.0f} min, {cpu / seconds / (os.cpu_count() or 1):.0%} of the CPU.")
    return int(any(o.verdict == "fail" if o.group not in DEFECTS else not o.is_right for o in outcomes))


if __name__ == "__main__":
    sys.exit(main())
