"""The README's command, and plans that depart from it."""

import re

import pytest

from benchmarks.defects import plan_text
from tests.support.runs import LOCUST, injflood, run_plan, run_until_decided


def figures(result, target):
    counts = result.experiment("flood", target)["counts"]
    return counts["sent"], counts["replayed"], counts["provider_calls"], counts["rejections"]


def test_the_readme_command_measures_the_headline_on_both_channels(tmp_path):
    result = run_plan(tmp_path, None, "--headless", command=LOCUST)
    assert result.code == 0, result.output
    for target in ("sampling", "tools"):
        assert figures(result, target) == (500, 199, 20, {"-32002": 281})
    assert len(re.findall(r"rejected +281 +281 × -32002", result.output)) == 2
    again = injflood("check", result.folder)
    assert (again.code, again.output.strip() in result.output) == (0, True), again.output


@pytest.mark.parametrize(
    ("settings", "sent", "replayed", "calls"),
    [
        (["expect.limit.requests=7", "flood.total=90", "flood.duplicates=30"], 90, 29, 7),
        (["expect.limit.requests=30", "flood.total=200", "flood.duplicates=25%"], 200, 49, 30),
    ],
)
def test_the_expected_figures_follow_the_plan(tmp_path, settings, sent, replayed, calls):
    result = run_plan(tmp_path, None, "--experiments=flood", "--set=flood.over=1", *(f"--set={s}" for s in settings))
    assert result.code == 0, result.output
    rejected = sent - replayed - calls
    assert figures(result, "tools") == (sent, replayed, calls, {"-32002": rejected})
    expected = result.experiment("flood", "tools")["expected"]
    assert [expected[key] for key in ("replayed", "provider_calls", "rejected")] == [
        [n, n] for n in (replayed, calls, rejected)
    ]


def test_a_breaker_that_opens_in_mid_flood_is_predicted(tmp_path):
    result = run_plan(tmp_path, None, "--experiments=flood,breaker-reconnect", "--set=expect.breaker.after=100")
    assert result.code == 0, result.output
    flood = result.experiment("flood", "tools")
    assert flood["counts"]["rejections"] == {"-32002": 100, "-32003": 181}
    assert flood["expected"]["breaker_open"][0] <= 181 == flood["expected"]["breaker_open"][1]


def test_without_provider_counts_what_needs_them_is_inconclusive(tmp_path):
    result = run_plan(tmp_path, None, "--set=provider.source=none", "--set=run.within=0", "--set=flood.over=2")
    assert result.code == 3, result.output
    assert (result.report["counts"]["provider_calls"], result.report["counts"]["replayed"]) == (None, None)
    for id in ("replay.before-limiter", "replay.no-provider-call", "breaker.survives-reconnect"):
        assert result.check(id)["verdict"] == "inconclusive"
    assert result.check("limit.too-many")["verdict"] == "pass"


@pytest.mark.parametrize(("defects", "code"), [([], 0), (["--defect=breaker-lost-on-reconnect"], 1)])
def test_a_breaker_with_the_limiters_code_is_probed_once_the_limiter_has_room(tmp_path, defects, code):
    settings = ["refusal.breaker_codes=[]", "expect.limit.per=3s", "expect.breaker.cooldown=1h"]
    plan = plan_text("thorough", "tools", "sampling")
    result = run_until_decided(
        tmp_path, plan, "--experiments=breaker-reconnect", *(f"--set={s}" for s in settings), *defects
    )
    assert (result.code, set(result.failed)) == (code, {"breaker.survives-reconnect"} if code else set()), result.output


@pytest.mark.parametrize(("defect", "failed"), [(None, []), ("no-replay", ["replay.no-provider-call"])])
def test_the_targets_own_counter_can_stand_in_for_the_meter(tmp_path, defect, failed):
    settings = ["provider.source=prometheus", "provider.url=/metrics", "provider.metric=demo_provider_calls_total"]
    settings += ["expect.limit.per=5m", "expect.replay.ttl=1h", "flood.over=1"]
    flags = ["--experiments=flood", *(f"--set={s}" for s in settings), *([f"--defect={defect}"] if defect else [])]
    result = run_plan(tmp_path, plan_text("thorough", "tools"), *flags)
    assert (result.code, result.failed[:1]) == (len(failed), failed), result.output
    assert result.report["counts"]["provider_calls"] == 5


@pytest.mark.parametrize(("defects", "failed"), [([], []), (["--defect=one-too-many"], ["limit.too-many"])])
def test_a_soak_gets_the_same_checks(tmp_path, defects, failed):
    soak = ["soak={duration=8, rate=30, identities=3}", "expect.breaker.after=1000", "expect.limit.per=2s"]
    result = run_until_decided(
        tmp_path, plan_text("thorough", "tools"), "--experiments=soak", *(f"--set={s}" for s in soak), *defects
    )
    assert (result.code, result.failed) == (len(failed), failed), result.output
    assert {record.step for record in result.history.records if record.id} == {"steady", "ramp", "bursts", "poisson"}
    assert result.check("replay.no-provider-call")["verdict"] == "pass"


@pytest.mark.parametrize(
    ("scope", "enforced", "experiments", "failed"),
    [
        ('["identity", "tool"]', "identity+tool", "other-tool", []),
        ('["identity", "tool"]', "identity", "other-tool", ["limit.tools"]),
        ("session", "session", "boundary,race", []),
    ],
)
def test_scopes(tmp_path, scope, enforced, experiments, failed):
    plan = f"""
        [reference]
        flags = ["--limit=5/300,scope={enforced}"]
        [target]
        url = "/mcp"
        era = "legacy"
        tool = "summarise"
        arguments = {{ doc = "{{text}}" }}
        other_tool = {{ tool = "translate", arguments = {{ doc = "{{text}}" }} }}
        [[identity]]
        count = 4
        headers = {{ X-Tenant = "{{n}}" }}
        [expect.limit]
        requests = 5
        per = "5m"
        [provider]
        listen = "127.0.0.1:0"
    """
    result = run_plan(tmp_path, plan, f"--experiments={experiments}", f"--set=expect.limit.scope={scope}")
    assert (result.code, result.failed) == (len(failed), failed), result.output
