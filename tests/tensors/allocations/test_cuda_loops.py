"""Long loops on CUDA are read with less work, and give the same figures as a replay of every entry."""

import pytest

from nbmem.units import MIB
from tests.support.cuda_cells import PRELUDE, true_peak, use_of

pytestmark = pytest.mark.cuda

COUNTS_ENTRIES_READ = """
from nbmem.torch_private.history import History
def counted(history, read=History.snapshot):
    taken = read(history)
    entries.append(len(taken["device_traces"][0]))
    return taken
entries, History.snapshot = [], counted
"""
# The odd step makes the same blocks as the others, so the allocator's totals cannot tell it from them.
REPEATING = """%%memtrack
for i in range(4_000):
    first = ones(64)
    if i != {odd}:
        del first
    second = ones(64)
    first = second = None
    if i == {keeping}:
        kept = ones(1)
    step(1)"""


@pytest.mark.parametrize(("odd", "keeping"), [(-1, -1), (3_100, -1), (-1, 3_100)])
def test_steps_that_only_repeat_are_left_unread_and_nothing_is_missed(start_kernel, odd, keeping):
    k = start_kernel()
    k.run("%load_ext nbmem\nimport torch" + PRELUDE + "build()\nstep(1)" + COUNTS_ENTRIES_READ)
    made = k.value("torch.cuda.memory_stats()['allocation.all.allocated']")

    use = use_of(k, REPEATING.format(odd=odd, keeping=keeping))

    assert (use["peak"], use["peak_exact"]) == (k.value("torch.cuda.max_memory_allocated()"), True)
    assert use["peak_line"] == (3 if odd < 0 else 6)
    lines = {row["holder"]: row["line"] for row in k.report()["tensors"] if row["bytes"] > 0}
    assert (lines.pop("kept", None), set(lines.values())) == (9 if keeping > 0 else None, {10})
    made = k.value("torch.cuda.memory_stats()['allocation.all.allocated']") - made
    assert sum(k.value("entries")) < made  # each block has two entries at least


# A new batch is made before the last one ends, so addresses take turns. Validation breaks the rhythm.
EPOCHS = """def fit(odd):
    loader = torch.utils.data.DataLoader(range(2_500), None, num_workers=1, pin_memory=True)
    for epoch in range(3):
        for i in loader:
            batch = ones(2)
            first = ones(64)
            if (epoch, i) != odd:
                del first
            second = ones(64)
            first = second = None
            step(1)
        with torch.no_grad():
            for _ in range(7):
                net(ones(1).view(-1, 2048))
"""


@pytest.mark.parametrize("odd", [None, (2, 0), (2, 1_201)])
def test_below_an_earlier_peak_repeats_are_left_unread_too_and_nothing_is_missed(kernel, odd):
    kernel.run(PRELUDE + "build()\nstep(1)" + COUNTS_ENTRIES_READ + EPOCHS)
    made = kernel.value("torch.cuda.memory_stats()['allocation.all.allocated']")
    wanted = true_peak(kernel, f"fit({odd})")
    made = kernel.value("torch.cuda.memory_stats()['allocation.all.allocated']") - made

    use = use_of(kernel, f"%%memtrack\nfit({odd})")

    assert (use["peak"], use["peak_exact"]) == (wanted, True)
    assert sum(kernel.value("entries")) < 1.5 * made
    (values,) = (s["values"] for s in kernel.report()["timeline"]["series"] if s["name"] == "cuda:0")
    assert max(values) == wanted


def test_a_result_that_is_replaced_now_and_then_has_its_last_line(kernel):
    kernel.run(PRELUDE + "build()\nstep(1)")

    kernel.run("""%%memtrack
for i in range(4_000):
    out = ones(1)
    if i % 20 == 10 and i < 3_000:
        best = out.clone()
    if i == 3_010:
        best = out.clone()
    step(1)""")

    lines = {row["holder"]: row["line"] for row in kernel.report()["tensors"]}
    assert (lines["out"], lines["best"]) == (3, 7)


def test_a_phases_peak_is_found_in_a_step_with_the_usual_blocks_and_the_usual_highest_level(kernel):
    kernel.run(PRELUDE + "build()\nstep(1)")
    cell = """%%memtrack
for i in range(3_000):
    loss = net(ones(1).view(-1, 2048)).sum()
    first = ones(64)
    if i != {}:
        del first
    second = ones(64)
    first = second = None
    loss.backward()
    adam.step()
    ones(512)"""

    usual, odd = (use_of(kernel, cell.format(odd))["phases"]["forward"]["peak"] for odd in (-1, 2_500))

    assert round((odd - usual) / MIB) == 64


COUNTS_EVENTS_REPLAYED = """
from nbmem.tensors.allocations.cuda_blocks import Replay
def counted(*arguments, run=Replay.run, **options):
    events = run(*arguments, **options)
    replayed.append(len(events.sizes))
    return events
replayed, Replay.run = [], counted
"""
# Some blocks are larger than was asked for, by a part that depends on their neighbours.
KEEPING = """%%memtrack
losses, recent = [], []
for i in range(4_000):
    losses.append(torch.ones((), device="cuda"))
    recent = [*recent[-3:], ones(1.3 + i % 5)]
    if i == 3_333:
        ones(256)
    step(1)"""


@pytest.mark.parametrize(
    "beside", ["", "threading.Thread(target=time.sleep, args=[999], daemon=True).start()"]
)
def test_a_loop_that_keeps_tensors_is_not_replayed_and_has_its_peak_and_lines(kernel, beside):
    kernel.run(PRELUDE + "build()\nstep(1)" + COUNTS_EVENTS_REPLAYED + beside)
    kernel.run("torch.cuda.reset_peak_memory_stats()")
    made = kernel.value("torch.cuda.memory_stats()['allocation.all.allocated']")

    use = use_of(kernel, KEEPING)

    assert (use["peak"], use["peak_exact"]) == (kernel.value("torch.cuda.max_memory_allocated()"), True)
    assert use["peak_line"] == 7
    rows = [row for row in kernel.report()["tensors"] if row["holder"].startswith(("losses", "recent"))]
    assert {(row["holder"][:6], row["line"]) for row in rows} == {("losses", 4), ("recent", 5)}
    made = kernel.value("torch.cuda.memory_stats()['allocation.all.allocated']") - made
    assert sum(kernel.value("replayed")) < 1.5 * made  # each block has two events


@pytest.mark.cards(2)
@pytest.mark.parametrize(
    ("elsewhere", "rises"),
    [("on_thread(lambda: ones(64))", (128, 0)), ("ones(64, 'cuda:1')", (64, 64))],
    ids=["thread", "card"],
)
def test_a_block_like_the_others_counts_where_it_was_made(kernel, elsewhere, rises):
    """The CPU's profiler misses another thread's blocks, and does not tell one card from another."""
    kernel.run(PRELUDE + "ones(512), ones(512, 'cuda:1');")

    kernel.run(f"""%%memtrack
for i in range(60_000):
    first = ones(64)
    if i == 50_000:
        {elsewhere}
    del first""")

    uses = [kernel.report()["devices"].get(card) for card in ("cuda:0", "cuda:1")]
    assert tuple((use["peak"] - use["before"]) / MIB if use else 0 for use in uses) == rises
    assert all(use["peak_exact"] for use in uses if use)
