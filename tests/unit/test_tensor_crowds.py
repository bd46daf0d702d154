"""Long containers are read in bulk, and must give what a visit to each tensor would."""

import random

import pytest

from nbmem.tensors import census, rows, walk
from tests.support.cells import fresh_cells

cells = pytest.fixture(fresh_cells)

CROWDS = {
    "list": ("[torch.ones(4) for _ in range(1200)]", "crowd[{}]"),
    "dict": ("{n: torch.ones(4) for n in range(1200)}", "crowd[{}]"),
    "pairs": ("[(n, torch.ones(4)) for n in range(1200)]", "crowd[{}][1]"),
}
CHANGES = [
    "{item}.resize_(100)",
    "{item}.data = torch.ones(7, dtype=torch.int8)",
    "{item}.data = {item}.data[:1]",
    "{item}.unsqueeze_(0)",
    "{item}.grad = torch.ones_like({item})",
    "{item}.extra = torch.ones(9)",
    "{item}.share_memory_()",
    "alias = {item}",
    "weight = nn.Parameter({item}.float())",
    "weight = alias = None",
    "crowd[{n}] = torch.ones(11)",
    "crowd[{n}], crowd[0] = crowd[0], crowd[{n}]",
    "crowd[{n}] = crowd[1]",
]


def described(found):
    return {
        key: (str(block.trail), block.dtype, block.shape, block.bytes, block.role, block.shared)
        for key, block in found.blocks().items()
        if block.trail.origin == "variable"
    }


@pytest.mark.parametrize("kind", CROWDS)
def test_a_changing_crowd_reads_as_it_does_one_by_one(cells, kind, monkeypatch):
    source, item = CROWDS[kind]
    cells.run(f"crowd = {source}")
    census.take(cells)
    chooser = random.Random(0)
    for change in chooser.sample(CHANGES, len(CHANGES)):
        n = chooser.randrange(2, 1200)
        result = cells.track(change.format(item=item.format(n), n=n))
        cpu, bulk = result.devices["cpu"], census.take(cells)
        assert sum(row.bytes for row in result.rows) == cpu.after - cpu.before, change
        with monkeypatch.context() as patch:
            patch.setattr(walk.Walk, "_take_crowd", lambda *_: False)
            patch.setattr(census, "_latest", bulk)
            single = census.take(cells)
        assert described(bulk) == described(single), change
        assert bulk.by_device() == single.by_device(), change
        assert set(rows.largest_roots(bulk, 99)) == set(rows.largest_roots(single, 99)), change


@pytest.mark.parametrize("kind", CROWDS)
def test_an_unchanged_crowd_is_left_out_of_the_comparison(cells, kind):
    cells.run(f"crowd = {CROWDS[kind][0]}")
    first, second = census.take(cells), census.take(cells)
    assert len(second.crowded) == 1200
    assert second.tensors_apart_from(first).keys().isdisjoint(second.crowded)


@pytest.mark.parametrize(("kept", "rules"), [(8000, []), (300, ["view-pins-storage"])])
def test_slices_in_bulk_add_up_to_what_they_show(cells, kept, rules):
    found = cells.findings(f"parts = list(torch.ones(8000, 1024)[:{kept}])\nsame = parts * 80")
    assert [finding.rule for finding in found] == rules


def test_the_peak_follows_a_crowd_that_is_replaced(cells):
    cells.run("crowd = [torch.ones(256) for _ in range(25_000)]")
    cpu = cells.track("crowd = None\nnew = torch.ones(256 * 26_000)", detail=True).devices["cpu"]
    assert cpu.peak_exact
    assert cpu.peak - cpu.before == 1000 * 1024
