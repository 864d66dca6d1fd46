"""Batches and other shapes of the call, in simulated time. tests/third_party/typescript has a real server."""

import pytest

from benchmarks.simulator import Habits
from injflood.controls import build_schedule
from tests.support.plans import TARGET, complete_plan, outcome, simulated_report

ALGORITHMS = ["sliding-log", "fixed-window", "sliding-counter", "token-bucket"]
LEGACY = TARGET | {"era": "legacy"}
VARIED = TARGET | {"arguments": {"doc": "{text}", "style": "short"}, "vary": {"style": "long"}}
SERVES_BATCHES = Habits(batches="served")


def limited(algorithm="sliding-log", identities=12, target=LEGACY, **keys):
    return complete_plan(
        {"limit": {"algorithm": algorithm, "requests": 20, "per": 60} | keys}, identities, target=target
    )


def verdict_of(report, check):
    return next(each.verdict for each in report.checks if each.id == check)


@pytest.mark.parametrize("identities", [1, 12])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_call_of_a_batch_must_take_a_slot(algorithm, identities):
    plan = limited(algorithm, identities)
    sound = simulated_report(plan, habits=SERVES_BATCHES)
    assert (sound.verdict, verdict_of(sound, "limit.batch")) == ("pass", "pass")
    broken = simulated_report(plan, habits=SERVES_BATCHES, defects=["batch-takes-one-slot"])
    assert outcome(broken) == ("fail", "limit.batch")


@pytest.mark.parametrize("batches", ["no-such-version", "error"])
def test_a_target_that_takes_no_batches_passes(batches):
    assert verdict_of(simulated_report(limited(), habits=Habits(batches=batches)), "limit.batch") == "pass"


def test_no_batch_is_sent_in_the_era_that_has_none():
    schedule = build_schedule(limited(target=TARGET | {"era": "2026-07-28"}))
    assert not any(send.is_rpc_batch for experiment in schedule.experiments for send in experiment.sends)


BUDGET = {"tokens": 30_000, "per": "1m"}
BUDGETS = {
    "alone": {"budget": BUDGET},
    "under a small limit": {"budget": BUDGET, "limit": {"algorithm": "sliding-log", "requests": 10, "per": 60}},
    "far above the largest prompt": {"budget": BUDGET | {"tokens": 20_000_000, "algorithm": "sliding-counter"}},
}


@pytest.mark.parametrize("expect", BUDGETS.values(), ids=BUDGETS)
@pytest.mark.parametrize(("defects", "verdict"), [([], "pass"), (["batch-not-charged"], "fail")])
def test_a_batch_must_be_charged_to_the_budget(expect, defects, verdict):
    report = simulated_report(complete_plan(expect, 12, target=LEGACY), habits=SERVES_BATCHES, defects=defects)
    assert report.verdict == verdict_of(report, "limit.budget") == verdict
    assert all("batch" in check.likely for check in report.checks if check.verdict == "fail")


@pytest.mark.parametrize(("defects", "passes"), [([], True), (["batch-not-charged"], False)])
def test_a_possible_edge_of_the_window_does_not_excuse_a_free_batch(defects, passes):
    plan = complete_plan({"budget": BUDGET | {"algorithm": "fixed-window"}}, 12, target=LEGACY)
    assert (simulated_report(plan, habits=SERVES_BATCHES, defects=defects).verdict == "pass") == passes


@pytest.mark.parametrize("keys", [*({"algorithm": name} for name in ALGORITHMS), {"queue": 3}], ids=str)
def test_each_listed_shape_must_take_a_slot(keys):
    plan = limited(target=VARIED, **keys)
    sound = simulated_report(plan)
    assert (sound.verdict, verdict_of(sound, "limit.shapes")) == ("pass", "pass")
    if "queue" not in keys:
        assert outcome(simulated_report(plan, defects=["shape-takes-no-slot"])) == ("fail", "limit.shapes")


def test_a_quick_run_with_no_room_to_measure_a_budget_still_uses_it_up():
    expect = {"budget": BUDGET, "limit": {"requests": 4, "per": "1h"}}
    schedule = build_schedule(complete_plan(expect, 1, target=LEGACY, run={}))
    assert [each.name for each in schedule.experiments if each.name in ("budget", "budget-batch")] == ["budget"]
