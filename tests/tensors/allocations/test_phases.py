"""Which phase and step each stretch of time is of."""

import time

import pytest

from nbmem.tensors.allocations.phases import PhaseLog, Rows
from nbmem.tensors.allocations.places import Place


def announcing(what, line=None):
    return lambda log: log.announce((what, time.perf_counter_ns(), line and Place(("train.py", line))))


CALLS = {
    "f": PhaseLog.forward_began,
    "F": lambda log: log.forward_began(anew=True),
    "(": announcing(Rows.backward_began, 5),
    ")": announcing(Rows.backward_ended),
    "[": announcing(Rows.optimizer_began, 6),
    "]": announcing(Rows.optimizer_ended),
}


def written(spans):
    return " ".join(f"{(span.phase or '-')[0]}{span.step}" for span in spans)


def spans_of(log):
    return log.between(0, time.perf_counter_ns())


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        pytest.param("f()[]f()[]", "f0 b0 -0 o0 -1 f1 b1 -1 o1 -1", id="plain"),
        pytest.param("()()[]()", "b0 -1 b1 -1 o1 -2 b2 -2", id="summed gradients"),
        pytest.param("()[][]()", "b0 -0 o0 -0 o0 -1 b1 -1", id="two optimizers"),
        pytest.param("[()][()]", "-0 b0 o0 -1 -1 b1 o1 -1", id="closure"),
        pytest.param("(f()[])", "b0 -0", id="inside backward"),
        pytest.param("()ffFf", "b0 -1 f1 f2", id="validation"),
        pytest.param(")()", "b0 -0", id="an end with no beginning"),
    ],
)
def test_spans(calls, expected):
    log = PhaseLog()
    for call in calls:
        CALLS[call](log)

    assert written(spans_of(log)) == expected
    assert not log.in_backward


def test_a_span_that_was_read_early_moves_to_the_step_that_it_leads_to():
    log = PhaseLog()
    for call in "()[":
        CALLS[call](log)
    spans = spans_of(log)
    log.forget_before(time.perf_counter_ns())
    assert (written(spans), spans[-1].place.line) == ("b0 -0 o0", ("train.py", 6))

    CALLS["("](log)

    assert log.in_backward
    assert (written(spans), spans[-1].place) == ("b0 -1 -1", None)


def test_an_interrupt_while_it_catches_up_loses_no_later_announcement():
    def interrupt(*arguments):
        raise KeyboardInterrupt

    log = PhaseLog()
    for call in (CALLS["("], announcing(interrupt), CALLS[")"]):
        call(log)
    with pytest.raises(KeyboardInterrupt):
        spans_of(log)

    assert (written(spans_of(log)), log.in_backward) == ("b0 -0", False)


def test_a_question_in_the_middle_of_catching_up_keeps_the_order():
    log, seen = PhaseLog(), []
    asks = announcing(lambda *_: seen.append((log.is_catching_up, log.in_backward)))
    for call in (CALLS["("], asks, CALLS[")"]):
        call(log)

    assert (written(spans_of(log)), seen) == ("b0 -0", [(True, True)])
