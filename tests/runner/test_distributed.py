import os
import signal
import time
from collections import Counter

import pytest

from injflood.history import CALL, WorkerClock, WorkerLost
from tests.runner.rig import (
    CHANNELS,
    FLOOD,
    FLOOD_FIGURES,
    LONG_SOAK,
    SKEWED,
    flood_figures,
    limiting_nginx,
    master_and_workers,
)
from tests.support.runs import injflood, run_plan


def calls(result):
    return [record for record in result.history.records if record.method == CALL]


def test_totals_and_traffic_are_the_same_for_any_number_of_workers(tmp_path, demo):
    traffic = []
    for workers in (1, 2, 4):
        before = demo.received()
        result = run_plan(tmp_path, demo.plan(*CHANNELS), *FLOOD, "--processes", workers)
        assert result.code == 0, result.output
        after = demo.received()
        for channel in CHANNELS:
            assert flood_figures(result, channel) == FLOOD_FIGURES
            assert after[channel] - before[channel] == FLOOD_FIGURES["sent"]
            assert {call.worker for call in calls(result) if call.target == channel} == set(range(workers))
        traffic.append(sorted((c.id, c.target, c.step, c.identity, c.body, c.tag) for c in calls(result)))
    assert traffic[0] == traffic[1] == traffic[2]


def test_a_worker_whose_clocks_are_5_s_off_changes_nothing(tmp_path, demo):
    with master_and_workers(tmp_path, demo.plan(), *FLOOD, wrappers=[(), SKEWED]) as (master, workers):
        result = master.finish()
        assert [worker.finish(30).code for worker in workers] == [0, 0]
    assert result.code == 0, result.output
    assert flood_figures(result) == FLOOD_FIGURES
    error = max(clock.error for clock in result.history.of(WorkerClock))
    assert error < 1
    # The meter is on the master's clock: each provider call must lie within a request that it answered.
    for provider_call in result.history.provider_calls:
        answered = [call for call in calls(result) if call.receipt == provider_call.receipt]
        assert any(call.sent - error <= provider_call.start <= call.done + error for call in answered)
    assert {call.worker for call in calls(result) if call.step == "fill"} == {0, 1}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_hung_worker_is_named_and_the_run_ends(tmp_path, demo, number):
    with master_and_workers(tmp_path, demo.plan(), *LONG_SOAK) as (master, workers):
        master.wait_for_calls(5)
        workers[1].process.send_signal(number)
        result = master.finish(60)
    assert result.code == 3, result.output
    (lost,) = result.history.of(WorkerLost)
    assert lost.name.endswith(f":{workers[1].process.pid}")
    assert lost.name in result.output
    assert lost.name in result.experiment("soak")["problem"]


def test_a_worker_stops_sending_when_its_master_is_killed(tmp_path, demo):
    def has_gone_quiet():
        before = demo.received()
        time.sleep(1)
        return demo.received() == before

    with master_and_workers(tmp_path, demo.plan(), *LONG_SOAK, wrappers=[()]) as (master, workers):
        master.wait_for_calls(5)
        os.kill(master.process.pid, signal.SIGKILL)
        workers[0].wait_until(has_gone_quiet, timeout=30)
    checked = injflood("check", master.folder)
    assert checked.code == 3, checked.output


def test_secrets_resolve_on_the_worker_and_not_on_the_master(tmp_path, demo):
    needs_key = ("--set", "target.headers.X-Key=${KEY}")
    wrappers = [("env", "KEY=only-on-this-worker"), ()]
    with master_and_workers(tmp_path, demo.plan(), *FLOOD, *needs_key, wrappers=wrappers) as (master, workers):
        result = master.finish()
    assert result.code == 2, result.output
    assert f":{workers[1].process.pid}: The plan uses ${{KEY}}" in result.output


def test_10_000_identities_have_a_quota_each_and_no_label(tmp_path):
    with limiting_nginx(tmp_path / "nginx", 10_000) as (plan, received):
        flags = ("--experiments", "every-identity", "--set", "flood.rate=3000", "--processes", 2)
        result = run_plan(tmp_path, plan, *flags)
        assert result.report["counts"]["sent"] == received() == 20_000, result.output
    answers = Counter(call.identity for call in calls(result) if call.outcome == "answered")
    assert (len(answers), set(answers.values())) == (10_000, {1})
    assert not result.failed
    assert len((result.folder / "metrics.prom").read_text().splitlines()) < 400
