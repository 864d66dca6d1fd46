"""What the simulated workers and wire make of a step, driven by the real runner."""

from collections import Counter
from itertools import pairwise

import pytest

from benchmarks.simulator.gateway import Build, Habits
from benchmarks.simulator.network import Network
from benchmarks.simulator.simulation import Simulation
from injflood.errors import TargetError
from injflood.history.marks import TAG_SLOT
from injflood.plan import parse_plan
from injflood.schedule import ListTools
from injflood.schedule.pace import TOGETHER, Pace
from injflood.schedule.steps import Experiment, Hook, ObeyHint, Reconnect, Schedule, Send

PARAMS = {"name": "summarise", "arguments": {"doc": TAG_SLOT}}
URL = "http://127.0.0.1:1"


def send(label, count=1, first=1, **options):
    return Send(label, count, ("a",), PARAMS, first_tag=first, first_id=first, **options)


def play(*steps, limit=None, habits=None, network=None, **target):
    plan = parse_plan(
        {
            "target": {"url": URL, "replicas": URL, "tool": "summarise", "arguments": {"doc": "{text}"}, **target},
            "identity": {"name": "a"},
            "expect": {"limit": limit or {"requests": 1000, "per": 60}},
            "hooks": {"restart": URL},
        }
    )
    simulation = Simulation(plan, Build(plan.expect, habits or Habits()), network or Network(), seed=0)
    history = simulation.play(Schedule((Experiment("tools", "test", ("a",), steps),)))
    return sorted(history.records, key=lambda record: record.sent), history


def calls(records):
    return [record for record in records if record.id]


def test_one_by_one_waits_for_each_reply_and_stops_when_told():
    records = calls(play(send("ask", 9, until=("rejected", 2)), limit={"requests": 3, "per": 60})[0])
    assert [record.outcome for record in records] == ["answered"] * 3 + ["rejected"] * 2
    assert all(later.sent > earlier.done for earlier, later in pairwise(records))
    assert len({record.connection for record in records}) == 1


def test_a_paced_step_is_striped_and_keeps_its_times_within_the_skew():
    records, history = play(send("paced", 6, pace=Pace(6), replicas=(0, 1)), network=Network(workers=3, jitter=0.2))
    records, reached = calls(records), {call.tag: call for call in history.provider_calls}
    assert [(record.worker, record.replica) for record in records] == [(n % 3, n % 2) for n in range(6)]
    assert [record.sent - records[0].sent for record in records] == pytest.approx(range(6), abs=0.001)
    assert all(r.sent - 0.0004 < reached[r.tag].start < reached[r.tag].end < r.done + 0.0004 for r in records)


def test_sessions_last_until_a_reconnect_and_own_links_end_at_once():
    steps = send("one", 2), Reconnect("a"), send("two", first=3), send("own", first=4, own_links=True)
    records, _ = play(*steps, era="legacy")
    opening = ["initialize", "notifications/initialized"]
    first, second, own = ["tools/list", "call", "call", "DELETE"], ["call"], ["call", "DELETE"]
    assert [record.method for record in records] == opening + first + opening + second + opening + own
    assert list(Counter(record.session for record in calls(records)).values()) == [2, 1, 1]


def test_a_listing_goes_in_the_identity_s_session_and_takes_a_slot_where_that_is_charged():
    limit = {"requests": 3, "per": 60, "counts": ["tools/list"]}
    records, _ = play(ListTools("a"), send("one", 2), era="legacy", limit=limit)
    assert [(each.method, each.outcome) for each in records[3:]] == [
        ("tools/list", "answered"),
        ("call", "answered"),
        ("call", "rejected"),
    ]


def test_a_refused_handshake_leaves_the_calls_unsent():
    limit = {"requests": 2, "per": 60, "counts": ["initialize"]}
    records, _ = play(send("one"), Reconnect("a"), send("two", 2, first=2), era="legacy", limit=limit)
    assert [(record.outcome, record.code) for record in calls(records)[1:]] == [("unsent", "setup--32002")] * 2
    with pytest.raises(TargetError, match="already refusing"):
        play(send("one"), era="legacy", limit=limit, habits=Habits(spent_before=2))


def test_a_forgotten_session_costs_one_call():
    records, _ = play(
        send("one"), Hook("restart", "a"), send("two", 2, first=2), era="legacy", habits=Habits(forgets=True)
    )
    assert [record.code for record in calls(records)] == ["", "http-404", ""]


def test_held_calls_are_cancelled_or_time_out():
    held = {"pace": TOGETHER, "provider_hold": 5}
    records, history = play(send("cancel", 2, cancel_after=1, **held), send("slow", first=3, **held), timeout=2)
    ends = [(record.outcome, round(record.done - record.sent, 3)) for record in calls(records)]
    assert ends == [("cancelled", 1), ("cancelled", 1), ("unknown", 2)]
    assert [call.status for call in history.provider_calls] == [499] * 3


@pytest.mark.parametrize(
    ("fault", "outcome", "status"), [("hang", "unknown", 444), ("drop", "error", 444), ("cut", "error", 599)]
)
def test_the_provider_fails_as_the_step_asks(fault, outcome, status):
    records, history = play(send("broken", provider_fault=fault), send("after", first=2))
    assert [record.outcome for record in calls(records)] == [outcome, "answered"]
    assert [call.status for call in history.provider_calls] == [status, 200]


def test_requests_over_max_connections_wait_for_one():
    records, _ = play(send("crowd", 5, pace=TOGETHER, provider_hold=1), max_connections=2)
    assert [round(record.sent) for record in calls(records)] == [0, 0, 1, 1, 2]


def test_the_runner_can_obey_a_hint():
    limit = {"requests": 1, "per": 60, "retry_hint": True}
    records, _ = play(send("ask", 2), ObeyHint(at_most=99, margin=0), send("obey", first=3), limit=limit)
    assert [(r.outcome, round(r.sent)) for r in calls(records)] == [("answered", 0), ("rejected", 0), ("answered", 60)]


def test_some_lost_calls_still_reach_the_provider():
    records, history = play(send("lossy", 600, pace=Pace(6)), network=Network(loss=0.5, timeouts=0.5))
    lost = [record for record in records if record.outcome == "unknown"]
    reached = {call.tag for call in history.provider_calls}
    assert len(calls(records)) == 600
    assert {record.code for record in lost} == {"lost", "timeout"}
    assert len(lost) == pytest.approx(300, abs=50)
    assert sum(record.tag in reached for record in lost) / len(lost) == pytest.approx(2 / 3, abs=0.1)
