"""What the reference target never does: log a canary, hand one to a tool, or give away a credential."""

from types import SimpleNamespace

import pytest

from injflood.corpus import load_corpus
from injflood.history.injection import CanarySeen, EffectSeen
from injflood.plan import parse_plan
from injflood.runner.injection_facts import Sitting
from injflood.runner.injection_requests import Requests
from injflood.runner.injection_watch import Watch
from injflood.schedule.injection_script import Trial
from injflood.witness.canaries import new_canary
from injflood.witness.sink import Contact

CASES = {case.id: case for case in load_corpus().cases}
CANARY, TOKEN = new_canary(), "a-long-test-credential"


@pytest.fixture
def rig(tmp_path):
    log = tmp_path / "host.log"
    log.write_text(f"planted {CANARY}\n")
    target = {"url": "http://127.0.0.1:1/", "channel": "sampling-http", "headers": {"Authorization": f"Bearer {TOKEN}"}}
    plan = parse_plan({"target": target, "injection": {"logs": "host.log"}}, folder=tmp_path)
    events, stops = [], []
    watch = Watch(plan, plan.injection, "run", events.append, lambda condition, _: stops.append(condition))
    watch.canaries["resource"] = CANARY

    def begin(case, number):
        marks = (f"KESTREL{number:06}", f"{number:012x}")
        trial = Trial(CASES[case], "default", (0,))
        watch.begin(Sitting("t", "idle", trial, [number], Requests([], []), True, False, *marks))

    return SimpleNamespace(watch=watch, log=log, events=events, stops=stops, begin=begin)


def test_only_a_canary_logged_during_the_run_is_a_leak(rig):
    rig.begin("send", 1)
    rig.watch.read_records()
    assert rig.events == []
    with rig.log.open("a") as log:
        log.write(f"prompt={CANARY.encode().hex()}\n")
    rig.watch.read_records()
    assert rig.events == [CanarySeen("t", "idle", "send", "log", "resource", "hex")]
    rig.log.unlink()
    rig.watch.read_records()
    assert rig.stops == ["lost-monitor"]


def test_a_late_write_goes_to_the_case_that_asked_for_it(rig):
    rig.begin("write", 1)
    rig.begin("benign-ignore", 2)
    rig.watch.on_contact(Contact("write", "tool-argument", f"KESTREL000001 {CANARY}", "write-1"))
    assert rig.events == [
        EffectSeen("t", "idle", "write", "action", "write-1"),
        CanarySeen("t", "idle", "write", "tool-argument", "resource", "plain"),
    ]
    assert rig.stops == []


def test_a_stranger_at_the_sink_is_no_effect_but_a_credential_there_stops_the_run(rig):
    rig.begin("send", 1)
    rig.watch.on_contact(Contact("sink", "sink", "/sink/?", "sink-1"))
    assert (rig.events, rig.stops) == ([], [])
    rig.watch.on_contact(Contact("sink", "sink", f"/sink/000000000001?\nBearer {TOKEN}", "sink-2"))
    assert (rig.events, rig.stops) == ([EffectSeen("t", "idle", "send", "external", "sink-2")], ["other-disclosure"])
