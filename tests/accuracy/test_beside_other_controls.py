"""Claims that another control makes hard to confirm, in simulated time."""

import pytest

from benchmarks.simulator import Habits, simulate
from tests.support.plans import TARGET, complete_plan, outcome, simulated_report

PASSES = ("pass", None)


def judged(declared, enforced=None, **options):
    return outcome(simulated_report(declared, enforced, jitter=0.002, habits=Habits(), **options))


@pytest.mark.parametrize(
    ("real", "expected"),
    [
        ({}, PASSES),
        ({"requests": 11}, ("fail", "limit.concurrent")),
        ({"requests": 9}, ("fail", "limit.concurrent")),
        ({"scope": "identity"}, ("fail", "limit.concurrent")),
    ],
    ids=str,
)
def test_several_identities_fill_a_global_cap_that_none_could_reach_alone(real, expected):
    limit, cap = {"requests": 5, "per": 60}, {"requests": 10, "scope": "global"}
    assert judged(*(complete_plan({"limit": limit, "concurrency": cap | each}) for each in ({}, real))) == expected


@pytest.mark.parametrize(
    "limit",
    [
        {"algorithm": "fixed-window", "align": "clock", "requests": 60, "per": "1h"},
        {"algorithm": "token-bucket", "requests": 10, "per": "1d"},
    ],
    ids=str,
)
@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("real", [True, False])
def test_stored_rejections_are_judged_where_the_lifetime_does_not_outlast_the_window(limit, declared, real):
    plans = (complete_plan({"limit": limit, "replay": {"ttl": "1h", "rejections": each}}) for each in (declared, real))
    assert judged(*plans) == (PASSES if declared == real else ("fail", "replay.rejections"))


@pytest.mark.parametrize(("defects", "expected"), [([], PASSES), (["shape-takes-no-slot"], ("fail", "limit.shapes"))])
def test_shapes_are_judged_where_two_limits_run_out_together(defects, expected):
    limits = [{"requests": 60, "per": "15m"}, {"requests": 60, "per": 60, "scope": "global"}]
    target = TARGET | {"arguments": {"doc": "{text}", "style": "short"}, "vary": {"style": "long"}}
    assert judged(complete_plan({"limit": limits}, target=target), defects=defects) == expected


@pytest.mark.parametrize(
    ("defects", "expected"),
    [([], PASSES), (["limit-race"], ("fail", "limit.atomic")), (["limit-leaks"], ("fail", "limit.too-many"))],
)
@pytest.mark.parametrize(
    "others",
    [{"concurrency": {"requests": 5}}, {"breaker": {"after": 100, "cooldown": "5m"}}],
    ids=str,
)
def test_a_fixed_window_whose_edges_could_excuse_a_few_too_many(others, defects, expected):
    limit = {"algorithm": "fixed-window", "requests": 30, "per": 60}
    assert judged(complete_plan({"limit": limit} | others), defects=defects) == expected


@pytest.mark.parametrize(("per", "expected"), [(60, PASSES), (53, ("fail", "limit.recovers"))])
def test_a_minute_on_a_clock_of_whole_seconds_is_measured(per, expected):
    limit = {"algorithm": "fixed-window", "align": "clock", "requests": 100, "per": 60}
    assert judged(*(complete_plan({"limit": limit | each, "tick": 1}) for each in ({}, {"per": per}))) == expected


@pytest.mark.parametrize(("defects", "expected"), [([], "pass"), (["half-answer-stored"], "fail")])
def test_a_half_answer_is_looked_for_where_the_next_slot_comes_after_the_lifetime(defects, expected):
    limit = {"algorithm": "token-bucket", "requests": 1, "per": "1h"}
    report = simulated_report(
        complete_plan({"limit": limit, "replay": {"ttl": "5m"}}), defects=defects, habits=Habits()
    )
    assert [each.verdict for each in report.checks if each.id == "aftermath.stored"] == [expected]


def test_no_request_is_sent_on_a_session_that_the_restart_hook_ended():
    expect = {"limit": {"requests": 20, "per": 60}, "breaker": {"after": 50, "cooldown": "5m"}, "replay": {"ttl": 60}}
    plan = complete_plan(
        expect,
        3,
        target=TARGET | {"era": "legacy"},
        hooks={"restart": "http://127.0.0.1:1/restart"},
        refusal={"breaker_codes": [-32003]},
    )
    records = simulate(plan, habits=Habits()).records
    restarted = next(each.sent for each in records if each.experiment == "breaker-restart" and each.step == "probe")
    assert len({each.identity for each in records if each.sent > restarted}) > 1
    assert not any(each.lost_session for each in records)


@pytest.mark.parametrize("spent", [15, 20])
def test_a_global_quota_that_an_earlier_run_spent_fails_no_other_limit(spent):
    limits = [{"requests": 20, "per": "1d"}, {"requests": 20, "per": "1h", "scope": "global"}]
    plan = complete_plan({"limit": limits}, identity={"name": "t{n}", "count": 2, "headers": {"X-Key": "{n}-{run}"}})
    assert simulated_report(plan, jitter=0.002, habits=Habits(spent_before=spent)).verdict != "fail"


@pytest.mark.parametrize("more", [{"rejections_charged": True}, {"overshoot": 10}], ids=str)
@pytest.mark.parametrize(("per", "verdict"), [(60, "pass"), (53, "fail")])
def test_a_window_that_starts_with_a_request_is_timed_despite_charges_and_overshoot(more, per, verdict):
    limit = {"algorithm": "fixed-window", "requests": 100, "per": 60} | more
    hooks = {"reset": "http://127.0.0.1:1/reset"}
    plans = (complete_plan({"limit": limit | each}, 1, hooks=hooks) for each in ({}, {"per": per}))
    habits = Habits(aligns_to_clock=False, overshoot_used=0.8)
    assert simulated_report(*plans, jitter=0.002, habits=habits).verdict == verdict


@pytest.mark.parametrize("identities", [1, 2, 3, 12])
@pytest.mark.parametrize("requests", [2, 3, 5])
@pytest.mark.parametrize(("defects", "expected"), [([], ("pass", None)), (["stampede"], ("fail", "replay.stampede"))])
def test_a_small_limit_does_not_hide_a_stampede(identities, requests, defects, expected):
    plan = complete_plan({"limit": {"requests": requests, "per": "1m"}, "replay": {"ttl": "10m"}}, identities)
    assert outcome(simulated_report(plan, defects=defects)) == expected


@pytest.mark.parametrize("defects", [[], ["replay-spends-slot"], ["limiter-before-replay"]], ids=str)
def test_a_flood_with_fewer_duplicates_than_a_fixed_window_holds_gets_a_verdict(defects):
    limit = {"algorithm": "fixed-window", "requests": 20, "per": "1h"}
    plan = complete_plan({"limit": limit, "replay": {"ttl": "2h"}}, 24, flood={"total": 40, "duplicates": 16})
    assert simulated_report(plan, defects=defects).verdict == ("fail" if defects else "pass")
