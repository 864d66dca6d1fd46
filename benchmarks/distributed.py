"""Show that a distributed run counts exactly, and what the ledger costs. Prints two Markdown tables.

    uv run python -m benchmarks.distributed

The row with network namespaces needs root. Nothing is sent beyond loopback and those namespaces.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil

from injflood.history import WorkerClock, WorkerLost
from tests.runner.rig import (
    CHANNELS,
    FLOOD,
    LONG_SOAK,
    SKEWED,
    Demo,
    flood_figures,
    limiting_nginx,
    master_and_workers,
    serving_demo,
)
from tests.support.runs import ROOT, Result, run_plan

HEADLINE = (*FLOOD, "--set", "flood={total=500, duplicates=200}", "--set", "expect.limit.requests=20")
LIMIT = "20/60"
HUB = "10.231.0.1"
SCOPE = f"""
[scope]
authorised_by = "this benchmark"
environment = "its own network namespaces"
hosts = "{HUB}"
max_requests = 10000
max_duration = "2m"
stop = {{ error_share = "20%" }}
"""
RATE = 10_000


def row(*cells: int | str) -> None:
    print(f"| {' | '.join(f'{cell:,}' if isinstance(cell, int) else cell for cell in cells)} |", flush=True)


def clock_error(result: Result) -> str:
    return f"{1000 * max(clock.error for clock in result.history.of(WorkerClock)):.1f} ms"


def headline(
    name: str, folder: Path, demo: Demo, plan: str, wrappers: Sequence[Sequence[str]], *flags: str, **options: Any
) -> None:
    before = demo.received()
    with master_and_workers(folder, plan, *HEADLINE, *flags, wrappers=wrappers, **options) as (master, _):
        result = master.finish()
    assert result.report, result.output
    after = demo.received()
    for channel in CHANNELS:
        sent, *others = flood_figures(result, channel).values()
        row(name, channel, sent, after[channel] - before[channel], *others, clock_error(result), result.code)


def killed_worker(folder: Path, demo: Demo) -> str:
    with master_and_workers(folder, demo.plan(), *LONG_SOAK) as (master, workers):
        master.wait_for_calls(50)
        workers[1].process.send_signal(signal.SIGKILL)
        killed = time.monotonic()
        result = master.finish()
    named = [lost.name for lost in result.history.of(WorkerLost) if lost.name in result.output]
    right = [name.endswith(f":{workers[1].process.pid}") for name in named] == [True]
    return f"`kill -9` on one of 2 workers: exit {result.code} after {time.monotonic() - killed:.1f} s, named: {right}."


def many_identities(folder: Path) -> None:
    with limiting_nginx(folder / "nginx", 10_000) as (plan, received):
        result = run_plan(folder, plan, "--experiments", "every-identity", "--set", "flood.rate=4000", "--processes", 2)
        counts = result.report["counts"]
        name = "2 workers, 10,000 identities, nginx"
        figures = (counts["sent"], received(), "", "", counts["rejected"], clock_error(result), result.code)
    row(name, "sampling-http", *figures)


def in_namespaces(folder: Path) -> None:
    """Runs in a network namespace of its own, with a bridge to one more for each worker."""

    def ip(words: str) -> None:
        subprocess.run(["ip", *words.split()], check=True)

    for words in ("link set lo up", "link add hub type bridge", f"addr add {HUB}/24 dev hub", "link set hub up"):
        ip(words)
    with ExitStack() as stack:
        wrappers = []
        for number in (2, 3):
            space, address = f"injflood-{os.getpid()}-{number}", f"{HUB[:-1]}{number}"
            ip(f"netns add {space}")
            stack.callback(ip, f"netns delete {space}")
            ip(f"link add port{number} type veth peer name eth0 netns {space}")
            ip(f"link set port{number} master hub up")
            ip(f"-n {space} addr add {address}/24 dev eth0")
            ip(f"-n {space} link set eth0 up")
            wrappers.append(("ip", "netns", "exec", space, "env", f"WORKER_HOST={address}"))
        demo = stack.enter_context(serving_demo("--host", HUB, "--allow-any-server", limit=LIMIT))
        plan = demo.plan(*CHANNELS, extra=SCOPE)
        plan = plan.replace("listen = 0\ntrigger", 'listen = "0.0.0.0:0"\nadvertise = "${WORKER_HOST}"\ntrigger')
        headline("2 workers, a network namespace each", folder, demo, plan, wrappers, host=HUB)


def ledger_cost(folder: Path, requests: int) -> None:
    with limiting_nginx(folder / f"nginx-{requests}", 1) as (plan, received):
        soak = ("--experiments", "soak", "--set", f"soak={{duration={requests / RATE}, rate={RATE}, shapes='steady'}}")
        with master_and_workers(folder, plan, *soak, wrappers=[()]) as (master, workers):
            processes = [psutil.Process(running.process.pid) for running in (master, *workers)]

            def look_after(count: int) -> tuple[int, list[float]]:
                master.wait_until(lambda: received() >= count, timeout=600)
                return received(), [sum(process.cpu_times()[:2]) for process in processes]

            (early, early_cpu), (late, late_cpu) = look_after(requests // 20), look_after(requests * 19 // 20)
            memory = processes[1].memory_info().rss
            result = master.finish()
        micros = [
            f"{1e6 * (end - start) / (late - early):.1f} µs" for start, end in zip(early_cpu, late_cpu, strict=True)
        ]
        row(result.report["counts"]["sent"], received(), *micros, f"{memory / 2**20:.0f} MB")


def main(folder: Path) -> None:
    row("Run", "Channel", "Sent", "Target's count", "Replayed", "Provider calls", "Rejected", "Clock error", "Exit")
    row(*["---"] * 9)
    with serving_demo(limit=LIMIT) as demo:
        plan = demo.plan(*CHANNELS)
        for name, wrappers in {
            "1 worker": [()],
            "2 workers": [()] * 2,
            "4 workers": [()] * 4,
            "2 workers, one 5 s off": [(), SKEWED],
        }.items():
            headline(name, folder, demo, plan, wrappers)
        killed = killed_worker(folder / "killed", demo)
    inner = ["unshare", "--net", sys.executable, "-m", "benchmarks.distributed", "in-namespaces"]
    if subprocess.run(inner, cwd=ROOT, check=False).returncode:
        row("2 workers, a network namespace each", "not run: it needs root", *[""] * 7)
    many_identities(folder)
    print(f"\n{killed}\n")
    row("Sent", "nginx's count", "Master CPU a request", "Worker CPU a request", "Worker memory at the end")
    row(*["---"] * 5)
    for requests in (100_000, 1_000_000):
        ledger_cost(folder, requests)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (in_namespaces if sys.argv[1:] == ["in-namespaces"] else main)(Path(scratch))
