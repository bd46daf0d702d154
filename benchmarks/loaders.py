"""What probing costs, and how good its forecast and advice are."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Iterator
from typing import Any

from benchmarks.harness import LOAD, Figure, interleaved, kernel, ratios
from tests.support.kernel import Kernel

_DATA = """
import io, time
import numpy as np, torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

torch.set_num_threads(1)
file = io.BytesIO()
Image.fromarray(np.random.default_rng(0).integers(0, 255, (256, 256, 3), dtype="uint8")).save(file, "jpeg")

class Made(Dataset):
    def __init__(self, count, make):
        self.count, self.make = count, make
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        return self.make(index), index % 10

jpeg = Made(2400, lambda index: np.array(Image.open(io.BytesIO(file.getvalue())).resize((64, 64))))
trivial = Made(100_000, lambda index: index)
frames = Made(640, lambda index: torch.ones(3, 256, 256))
remote = Made(800, lambda index: time.sleep(0.005) or index)

def epoch(loader):
    global took
    start = time.perf_counter()
    for batch in loader:
        pass
    took = time.perf_counter() - start
"""
# The quickest decoding of each eight tells the machine's speed at that moment. That leaves out the
# probe's pauses, but would hide anything that slowed every sample.
_GAUGE = """
readings = torch.zeros(len(jpeg)).share_memory_().numpy()
def timed(index):
    start = time.perf_counter()
    image = jpeg.make(index)
    readings[index] = time.perf_counter() - start
    return image
gauged = Made(len(jpeg), timed)
def slowness():
    return float(readings.reshape(-1, 8).min(axis=1).mean())
"""


def _epoch(running: Kernel, cell: str, wanted: str = "took") -> Any:
    running.run(cell)
    return running.value(wanted)


def _probed(running: Kernel, data: str, workers: int, rounds: int, wanted: str) -> dict[str, list[Any]]:
    cell = f"epoch(DataLoader({data}, batch_size=64, num_workers={workers}))"
    timers = {
        "plain": functools.partial(_epoch, running, cell, wanted),
        "probed": functools.partial(_epoch, running, f"%%dlprobe\n{cell}", wanted),
    }
    return interleaved(timers, rounds)


def decoding() -> Iterator[Figure]:
    with kernel(LOAD, _DATA, _GAUGE) as running:
        for workers in (0, 2):
            runs = _probed(running, "gauged", workers, 15, "[took, took / slowness()]")
            clocked, evened = map(ratios, zip(*runs["probed"], strict=True), zip(*runs["plain"], strict=True))
            yield Figure(f"`%%dlprobe`, JPEGs, {workers} workers, by the clock", clocked, "x")
            yield Figure(f"`%%dlprobe`, JPEGs, {workers} workers, at even speed", evened, "x", 1.05)


def probe() -> Iterator[Figure]:
    with kernel(LOAD, _DATA) as running:
        # With no workers an epoch is soon over, and so needs more rounds.
        for workers, rounds in ((0, 101), (2, 15)):
            times = _probed(running, "trivial", workers, rounds, "took")
            slowed = ratios(times["probed"], times["plain"])
            yield Figure(f"`%%dlprobe`, trivial samples, {workers} workers", slowed, "x", 1.25)


def forecast() -> Iterator[Figure]:
    errors = []
    with kernel(LOAD, _DATA) as running:
        for workers in (1, 2, 4):
            running.run(
                f"%%dlprobe num_workers={workers}\nfor batch in DataLoader(frames, 16):\n    time.sleep(0.05)"
            )
            (use,) = running.report()["loaders"]
            errors.append(100 * abs(use["shm_predicted_bytes"] / use["shm_peak_bytes"] - 1))
    yield Figure("Shared-memory forecast for 1, 2 and 4 workers, off the measured peak by", errors, "%", 15)


def advice() -> Iterator[Figure]:
    counts = (0, 1, 2, 4, 8)
    with kernel(LOAD, _DATA) as running:
        for data in ("jpeg", "remote"):
            advised = []
            for _ in range(3):
                running.run(f"%dlprobe {data} batch_size=16 num_workers={','.join(map(str, counts))}")
                advised.append(running.report()["recommended"]["num_workers"])
            timers = {
                str(count): functools.partial(
                    _epoch, running, f"epoch(DataLoader({data}, 16, num_workers={count}))"
                )
                for count in counts
            }
            times = interleaved(timers, 3)
            usual = {int(count): statistics.median(values) for count, values in times.items()}
            short = [100 * (1 - min(usual.values()) / usual[count]) for count in advised]
            yield Figure(
                f"Advice for {data} samples ({advised} workers), short of the best speed by", short, "%", 15
            )
