"""What injflood alone is measured on: lag, memory, the time of a check, and the meter."""

import os
import re
import subprocess
import sys
import time

from benchmarks.throughput_parts.peers import wrk_command
from benchmarks.throughput_parts.target import LIMITED, TEXT, family
from injflood.history import ANSWERED, CALL, REJECTED
from tests.support.runs import INJFLOOD, Running, free_port, run_plan, start_run
from tests.support.servers import serving

MEGABYTE = 1_000_000
_METER = """
import sys, gevent
from injflood.history import encode_provider_calls
from injflood.plan import Provider
from injflood.witness.meter import Meter
calls = []
Meter(Provider(listen=sys.argv[1]), "00000000", 0.0, calls.append).start()
while True:
    gevent.sleep(0.05)
    encode_provider_calls(calls)
    calls.clear()
"""


def lag(target, folder, rate, seconds):
    """The median and the 99th percentile of `sent - intended`, in milliseconds."""
    requests = rate * seconds
    result = run_plan(folder, target.plan(rate, requests))
    calls = [record for record in result.history.records if record.method == CALL]
    if sum(record.outcome == ANSWERED for record in calls) != requests:
        raise SystemExit(f"Not every request was answered at {rate} a second:\n{result.output}")
    lags = sorted(record.sent - record.intended for record in calls)
    return lags[len(lags) // 2] * 1000, lags[len(lags) * 99 // 100] * 1000


def limited_run(target, folder, rate, requests):
    """Flood a real limiter through a master and one worker. The worker's megabytes at a tenth, and at the end."""
    before, sizes = target.served, []
    with start_run(folder, target.plan(rate, requests, LIMITED), "--processes", "1") as running:
        for mark in (requests // 10, requests * 0.99):
            running.wait_until(lambda mark=mark: target.served - before >= mark, timeout=600)
            sizes.append(family(running)[1].memory_info().rss / MEGABYTE)
        result = running.finish()
    counts = result.report["counts"]
    if counts[ANSWERED] + counts[REJECTED] != requests:
        raise SystemExit(f"Not every request was decided at {rate} a second:\n{result.output}")
    return sizes


def check(folder):
    """Seconds, peak megabytes and the verdict of `injflood check`, start-up included."""
    began = time.monotonic()
    process = subprocess.Popen([*INJFLOOD, "check", folder / "out"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    verdict = {0: "pass", 1: "fail", 3: "inconclusive"}[process.returncode]
    return time.monotonic() - began, usage.ru_maxrss * 1024 / MEGABYTE, verdict


def meter(folder, seconds):
    """Calls a second, from wrk."""
    port = free_port()
    body = f'{{"model":"m","messages":[{{"role":"user","content":"{TEXT.replace("@id@", "1")}"}}]}}'
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    with (
        serving([sys.executable, "-c", _METER, f"127.0.0.1:{port}"], port),
        Running(wrk_command(folder, url, {"Content-Type": "application/json"}, body, seconds)) as running,
    ):
        output = running.finish().output
    if "Non-2xx" in output:
        raise SystemExit(f"The meter refused calls:\n{output}")
    return float(re.search(r"Requests/sec:\s*([\d.]+)", output)[1])
