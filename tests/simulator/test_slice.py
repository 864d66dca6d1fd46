"""A slice of the benchmark in docs/accuracy.md."""

import pytest

from benchmarks.simulator.cases import draw_case
from benchmarks.simulator.outcomes import Grade, Trial
from injflood.controls import build_schedule

WRONG = (Grade.MUTANT_PASSED, Grade.SOUND_FAILED, Grade.CRASHED)
MOST_REQUESTS = 3000
"""Larger runs take most of the benchmark's time."""
ONCE_WRONG = [99, 117, 485, 769, 878, 1239, 2179, 2636, 2683, 2694, 2811, 3011, 3204, 3283, 3660, 3999]
ONCE_WRONG += [10155, 10168, 10288, 10317, 20140, 20146, 20236, 20672, 21030, 21463, 30191, 30278, 30805]
ONCE_WRONG += [20127, 40228, 40643, 40756, 70102, 100107, 100247, 100686, 101103]
ONCE_WRONG += [200151, 200398, 200814, 200878, 300390, 300588, 301282, 301433, 301468, 300839, 100261, 400177]
ONCE_WRONG += [602945, 604215]


def outcomes_of(seeds):
    cases = (case for case in map(draw_case, seeds) if build_schedule(case.plan).requests <= MOST_REQUESTS)
    return [Trial(case).run() for case in cases]


def test_seeds_that_once_got_a_wrong_verdict_do_not():
    assert [(each.seed, each.grade) for each in outcomes_of(ONCE_WRONG) if each.grade in WRONG] == []


def test_sound_gateways_that_were_once_left_without_a_verdict_pass():
    assert [each.grade for each in outcomes_of([200144, 200253, 200363, 400272, 400654])] == 5 * [Grade.RIGHT]


@pytest.mark.parametrize("seeds", [range(20), range(20, 40)], ids=str)
def test_no_verdict_is_wrong_and_most_name_the_truth(seeds):
    outcomes = outcomes_of(seeds)
    assert [(each.seed, each.grade) for each in outcomes if each.grade in WRONG] == []
    assert sum(each.grade is Grade.RIGHT for each in outcomes) > len(outcomes) / 2
