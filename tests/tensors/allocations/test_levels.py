"""A batch's summary is the same whether or not its events go round and round."""

import collections
import itertools
import random

import pytest

from nbmem.tensors.allocations import levels


def one_round(rng):
    """It may come back to its first level several times."""
    events = []
    for _ in range(rng.randint(1, 4)):
        made = rng.choices([8, 16, 24, 4096], k=rng.randint(1, 5))
        events += [*made, *(-size for size in rng.sample(made, len(made)))]
    return events


@pytest.mark.parametrize("flaw", ["none", "a spike", "a leak", "one free too many"])
def test_a_summary_agrees_with_adding_up_every_event(flaw):
    rng = random.Random(0)
    for _ in range(300):
        sizes = (one_round(rng) * rng.randint(2, 60))[rng.randint(0, 1) : -rng.randint(0, 2) or None]
        at = rng.randint(0, len(sizes))
        sizes[at:at] = {"none": [], "a spike": [9999, -9999], "a leak": [8], "one free too many": [-8]}[flaw]

        summary = levels.summarise(sizes, 100)

        expected = list(itertools.accumulate(sizes, initial=100))[1:]
        outline = [expected[index] for index in summary.outline]
        assert (summary.levels, summary.counts) == (expected, collections.Counter(sizes))
        assert (min(outline), outline[-1]) == (min(expected), expected[-1])
        assert max(summary.outline, key=expected.__getitem__) == expected.index(max(expected))


def test_a_round_is_found_past_shorter_stretches_that_repeat():
    step = [8, -8, 8, -8, 16, 24, -16, -24]

    assert levels._period((step * 50)[:-3]) == len(step)
