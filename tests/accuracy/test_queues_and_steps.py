"""Limiters that queue or refill in steps, and the plan lines that a wrong model is given, in simulated time."""

import re
import tomllib

import pytest

from benchmarks.simulator import Habits, simulate
from injflood.controls import judge
from injflood.errors import InputError
from tests.support.plans import complete_plan, outcome, simulated_report

LOG = {"requests": 10, "per": 10}
FIXED = LOG | {"algorithm": "fixed-window"}
COUNTER = LOG | {"algorithm": "sliding-counter"}
BUCKET = LOG | {"algorithm": "token-bucket"}
STEPS = BUCKET | {"refill": "steps"}
DEEP_STEPS = STEPS | {"burst": 25}
NGINX = BUCKET | {"burst": 1, "queue": 5}
RESERVOIR = FIXED | {"queue": 4}
ENDLESS = LOG | {"queue": "unbounded"}


def plan(limit, **tables):
    return complete_plan({"limit": limit}, **tables)


@pytest.mark.parametrize(
    "limit", [STEPS, DEEP_STEPS, NGINX, RESERVOIR, ENDLESS, COUNTER | {"queue": 3}, DEEP_STEPS | {"queue": 2}], ids=str
)
def test_a_sound_target_confirms_every_claim(limit):
    report = simulated_report(plan(limit), jitter=0.005)
    assert (outcome(report), report.partial) == (("pass", None), False)


@pytest.mark.parametrize("limit", [DEEP_STEPS, NGINX, RESERVOIR, ENDLESS], ids=str)
def test_a_quick_run_passes_a_sound_target(limit):
    assert outcome(simulated_report(plan(limit, run={}), jitter=0.005)) == ("pass", None)


@pytest.mark.parametrize(
    ("limit", "key", "real", "check"),
    [
        (RESERVOIR, "queue", 0, "limit.queue"),
        (RESERVOIR, "queue", 3, "limit.queue"),
        (RESERVOIR, "queue", 5, "limit.queue"),
        (NGINX, "queue", "unbounded", "limit.queue"),
        (ENDLESS, "queue", 8, "limit.queue"),
        (RESERVOIR, "requests", 11, "limit.too-many"),
        (ENDLESS, "requests", 9, "limit.too-few"),
        (NGINX, "per", 8.9, "limit.recovers"),
        (NGINX, "per", 11.2, "limit.recovers"),
        (DEEP_STEPS, "requests", 11, "limit.too-many"),
        (DEEP_STEPS, "burst", 24, "limit.too-few"),
        (DEEP_STEPS, "per", 11.2, "limit.recovers"),
        (DEEP_STEPS, "refill", "smooth", "limit.window"),
    ],
    ids=str,
)
def test_a_wrong_figure_fails_its_own_check_and_refutes_its_own_claim(limit, key, real, check):
    report = simulated_report(plan(limit), plan(limit | {key: real}), jitter=0.005)
    assert outcome(report) == ("fail", check)
    assert [each.key for each in report.claims if each.status == "refuted"] == [f"expect.limit.{key}"]


@pytest.mark.parametrize(
    ("defect", "check"), [("retry-hint-in-ms", "limit.retry-hint"), ("retry-hint-missing", "limit.retry-hint")]
)
def test_the_hint_of_a_full_queue(defect, check):
    hinted = plan(RESERVOIR | {"retry_hint": True})
    assert outcome(simulated_report(hinted)) == ("pass", None)
    assert outcome(simulated_report(hinted, defects=[defect])) == ("fail", check)


@pytest.mark.parametrize(
    ("limit", "fix"),
    [
        (LOG | {"refill": "steps"}, 'set algorithm = "token-bucket"'),
        (STEPS | {"burst": 4}, "Set requests = 4"),
        (LOG | {"queue": -1}, 'such as 5, or "unbounded"'),
        (RESERVOIR | {"rejections_charged": True}, "has rejections_charged"),
        (RESERVOIR | {"quota_headers": "remaining"}, "has quota_headers"),
        (ENDLESS | {"retry_hint": True}, "has retry_hint"),
    ],
    ids=str,
)
def test_keys_that_do_not_go_together_are_refused_with_the_fix(limit, fix):
    with pytest.raises(InputError, match=fix):
        plan(limit)


def test_a_queue_whose_waits_outlast_the_timeout_gives_no_pass():
    daily = {"requests": 5, "per": "1d"}
    report = simulated_report(plan(daily), plan(daily | {"queue": 1}))
    assert report.verdict != "pass"
    assert "queue" in report.checks[0].likely


@pytest.mark.parametrize(("real", "expected"), [(True, ("pass", None)), (False, ("fail", "replay.rejections"))])
def test_the_rejection_of_a_full_queue_is_stored_as_declared(real, expected):
    plans = (complete_plan({"limit": RESERVOIR, "replay": {"ttl": 600, "rejections": each}}) for each in (True, real))
    assert outcome(simulated_report(*plans, habits=Habits())) == expected


def following(advice, limit):
    """The table after a reader has done what the advice says."""
    lines, _, removed = re.split("If that is meant, |If it has no bound, ", advice)[-1].partition("remove ")
    assignments = re.findall(r'\w+ = (?:"[^"]*"|\w+)', lines)
    assert assignments or removed, advice
    kept = {key: value for key, value in limit.items() if key not in removed.split(" and ")}
    return kept | tomllib.loads("\n".join(assignments))


MODELS = (LOG, FIXED, COUNTER, BUCKET)


@pytest.mark.parametrize(
    ("declared", "real"),
    [
        *((declared, real) for declared in MODELS for real in MODELS if declared is not real),
        (BUCKET, STEPS),
        (BUCKET | {"burst": 25}, DEEP_STEPS),
        (DEEP_STEPS, BUCKET | {"burst": 25}),
        (FIXED | {"align": "clock"}, FIXED | {"align": "first-request"}),
        (FIXED | {"align": "first-request"}, LOG),
        (LOG, LOG | {"rejections_charged": True}),
        (LOG, ENDLESS),
        (LOG | {"retry_hint": True}, ENDLESS),
        (FIXED, RESERVOIR),
        (LOG, RESERVOIR),
        (BUCKET | {"burst": 6}, NGINX),
        (RESERVOIR, FIXED),
        (RESERVOIR, FIXED | {"queue": 7}),
        (RESERVOIR, FIXED | {"queue": "unbounded"}),
        (RESERVOIR | {"retry_hint": True}, FIXED | {"queue": "unbounded"}),
        (RESERVOIR, LOG | {"queue": 4}),
    ],
    ids=str,
)
def test_following_the_plan_line_of_another_model_leads_to_a_pass(declared, real):
    report = judge(plan(declared), simulate(plan(declared), plan(real), jitter=0.005))
    assert report.verdict == "fail"
    # Where the history fits several models, each is named, and the run under the true one passes.
    corrected = [following(advice, declared) for advice in report.checks[0].likely.split("; or ") if "If " in advice]
    verdicts = [simulated_report(plan(each), plan(real), jitter=0.005).verdict for each in corrected]
    assert verdicts.count("pass") == 1, corrected


@pytest.mark.parametrize(("requests", "burst", "stall"), [(500, 500, 0.006), (2000, 10, 0.01), (200, 10, 0.05)])
def test_a_machine_that_stalls_is_not_taken_for_a_queue(requests, burst, stall):
    limit = BUCKET | {"requests": requests, "per": 1, "burst": burst}
    tables = {"run": {"experiments": ["flood"]}, "provider": {"source": "none"}}
    fast = complete_plan({"limit": limit, "tick": 0.002}, 1, flood={"total": 4000, "rate": 4 * requests}, **tables)
    history = simulate(fast, habits=Habits(), provider_latency=0.0)
    # Four times a second, every reply is held up until the stall ends.
    history.records[:] = [each._replace(done=max(each.done, each.done // 0.25 / 4 + stall)) for each in history.records]
    assert judge(fast, history, with_figures=False).verdict != "fail"
