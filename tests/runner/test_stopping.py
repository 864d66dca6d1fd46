"""A run that is cut short leaves a folder that can be judged, and is never a pass."""

import os
import resource
import signal

import pytest

from injflood.history import HookRan, RunEnded
from tests.runner.rig import FLOOD, LONG_SOAK
from tests.support.runs import injflood, run_plan, start_run

SCOPE = """
[scope]
authorised_by = "the test"
environment = "loopback"
hosts = "127.0.0.1"
max_requests = 10000
max_duration = "10m"
stop = { error_share = "20%" }
"""


def stopped(result):
    assert result.code == 3, result.output
    assert result.report["verdict"] == "inconclusive"
    assert "Traceback" not in result.output
    return result.history.of(RunEnded)[0].stopped


@pytest.mark.parametrize(
    ("number", "flags", "reason"), [(signal.SIGINT, ["--processes", 2], "Ctrl-C"), (signal.SIGTERM, [], "SIGTERM")]
)
def test_a_signal_ends_the_run_with_every_record(tmp_path, demo, number, flags, reason):
    before = demo.received()["tools"]
    with start_run(tmp_path, demo.plan(), *LONG_SOAK, *flags) as run:
        run.wait_for_calls(5)
        os.killpg(run.process.pid, number)
        result = run.finish(60)
    assert stopped(result) == reason
    counts = result.report["counts"]
    assert counts["sent"] - counts["unknown"] <= demo.received()["tools"] - before <= counts["sent"]


def test_locust_s_time_limit_is_inconclusive(tmp_path, demo):
    assert "-t" in stopped(run_plan(tmp_path, demo.plan(), *LONG_SOAK, "-t", 1))


def test_a_full_disk_stops_the_run(tmp_path, demo):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

    result = run_plan(tmp_path, demo.plan(), *LONG_SOAK, preexec_fn=limit_files, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert result.code == 3, result.output
    assert "history.jsonl cannot be written" in result.output
    assert injflood("check", result.folder).code == 3


def test_an_outage_is_undone_when_the_run_is_stopped_in_it(tmp_path, demo):
    hooks = """[hooks]\nstop_store = "sh -c 'touch down; sleep 100'"\nstart_store = "rm down"\n"""
    outage = ("--set", "expect.limit.on_store_outage=closed", "--experiments", "outage")
    with start_run(tmp_path, demo.plan(extra=hooks), *outage) as run:
        run.wait_until((tmp_path / "down").exists)
        run.process.send_signal(signal.SIGINT)
        result = run.finish(60)
    assert stopped(result) == "Ctrl-C"
    assert [(ran.hook, ran.ok) for ran in result.history.of(HookRan)] == [("stop_store", False), ("start_store", True)]
    assert not (tmp_path / "down").exists()


def test_the_request_budget_blocks_a_schedule_and_counts_set_up_requests(tmp_path, demo):
    blocked = run_plan(tmp_path, demo.plan(extra=SCOPE), *LONG_SOAK, "--set", "scope.max_requests=100")
    assert blocked.code == 2, blocked.output
    assert "scope.max_requests" in blocked.output

    result = run_plan(tmp_path, demo.plan(extra=SCOPE), *FLOOD, "--set", "scope.max_requests=60")
    assert "scope.max_requests" in stopped(result)
    assert len(result.history.records) <= 60


def test_a_stop_condition_ends_the_run(tmp_path, demo):
    result = run_plan(tmp_path, demo.plan(extra=SCOPE), *LONG_SOAK, "--set", "scope.stop.provider_calls=3")
    assert "scope.stop.provider_calls" in stopped(result)
