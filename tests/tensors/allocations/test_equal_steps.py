"""Which steps are passed over, and the levels that stand for them."""

import itertools
import random

import pytest

from nbmem.tensors.allocations.equal_steps import EqualSteps

LEVEL, KEEPS, DROPS = [8, 16, -8, -16], [8, 16, -16], [16, -8, -16]


def passed(finder, steps, level=100):
    sizes = list(itertools.chain(*steps))
    starts = list(itertools.accumulate(map(len, steps[:-1]), initial=0))
    runs = finder.runs(sizes, starts, level)
    levels = list(itertools.accumulate(sizes, initial=level))[1:]
    for run in runs:
        these = levels[starts[run.first] : starts[run.stop]]
        assert run.outline == {index: levels[index] for index in sorted(run.outline)}
        assert (min(run.outline.values()), max(run.outline.values())) == (min(these), max(these))
        assert list(run.outline)[-1] == starts[run.stop] - 1
    return [number for run in runs for number in range(run.first, run.stop)]


@pytest.mark.parametrize(
    ("steps", "numbers"),
    [
        ([LEVEL] * 5, [1, 2, 3]),
        ([KEEPS] * 5, [0, 1, 2, 3]),
        ([DROPS] * 5, [1, 2, 3]),
        ([KEEPS, KEEPS, KEEPS, DROPS, DROPS, KEEPS, []], [0, 1, 4, 5]),
    ],
)
def test_only_the_highest_of_a_kind_and_the_last_are_followed(steps, numbers):
    assert passed(EqualSteps(), steps) == numbers


def test_no_step_that_is_passed_over_began_above_all_like_it_that_were_followed():
    dice, finder, level, highest = random.Random(0), EqualSteps(), 10_000, {}
    for _ in range(200):
        steps = dice.choices([LEVEL, KEEPS, DROPS], k=dice.randint(1, 12))
        numbers = passed(finder, steps, level)
        *firsts, level = itertools.accumulate(map(sum, steps), initial=level)

        for number in set(range(len(steps))).difference(numbers):
            highest[id(steps[number])] = max(firsts[number], highest.get(id(steps[number]), 0))
        assert all(firsts[number] <= highest[id(steps[number])] for number in numbers)
