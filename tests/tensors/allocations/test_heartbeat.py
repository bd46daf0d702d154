"""The heartbeat's thread is not one of `threading`'s, so its end is checked by its frames."""

import os
import threading

import pytest

from nbmem.cleanup import Cleanup
from nbmem.introspect.frames import running_frames, stack
from nbmem.tensors.allocations.heartbeat import Heartbeat
from tests.support.cells import fresh_cells
from tests.support.kernel import wait_for

cells = pytest.fixture(fresh_cells)


def has_ended():
    frames = (frame for innermost in running_frames().values() for frame in stack(innermost))
    return not any(frame.f_code is Heartbeat._run.__code__ for frame in frames)


def start(beat, action=lambda: None):
    undo = Cleanup()
    Heartbeat(beat, action, undo, first_pause=0.001, on_cells_thread=True)
    return undo


def test_the_action_runs_on_the_main_thread_and_the_thread_ends():
    threads, before = [], set(threading.enumerate())
    undo = start(lambda request: request() or 0.001, lambda: threads.append(threading.get_ident()))
    wait_for(lambda: len(threads) > 2)
    undo.close()
    wait_for(has_ended)

    assert set(threads) == {threading.get_ident()}
    assert set(threading.enumerate()) == before


def test_closing_waits_for_a_beat_that_has_begun_and_drops_its_request():
    begun, go, log = threading.Event(), threading.Event(), []

    def beat(request):
        begun.set()
        go.wait()
        request()
        log.append("beat")
        return 0.001

    undo = start(beat, lambda: log.append("action"))
    begun.wait()
    undo.add(threading.Timer(0.05, go.set).start)
    undo.close()
    at_close = log[:]
    wait_for(has_ended)

    assert at_close.count("beat") == 1
    assert log == at_close


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_child_that_was_forked_during_a_beat_can_close_it():
    begun, go = threading.Event(), threading.Event()
    undo = start(lambda request: begun.set() or (go.wait() and 1))
    begun.wait()
    if not (child := os.fork()):
        undo.close()
        os._exit(7)
    go.set()
    undo.close()

    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.parametrize("detail", [False, True])
def test_an_interrupted_block_leaves_no_heartbeat(cells, detail):
    with pytest.raises(KeyboardInterrupt):
        cells.track("torch.ones(9)\nraise KeyboardInterrupt", detail=detail)

    wait_for(has_ended)
