"""What every kind of device tells the ledger, and the interface through which it is read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from nbmem.units import MIB


def is_clearly_higher(peak: int, before: int) -> bool:
    """Whether a peak has risen by enough for its steps to be traced again."""
    return peak > 1.05 * before + MIB


class Held(NamedTuple):
    """A block in use."""

    size: int
    asked: int  # of `size`; the rest is the allocator's rounding


class Gap(NamedTuple):
    """Some events were missed."""

    why: str
    ceiling: int | None = None  # the most that the level can have been meanwhile
    overstated: bool = False  # frees were among them, so the ledger's peak is not even a lower bound


@dataclass(frozen=True)
class Batch:
    """One device's allocations and frees since the last read, in order."""

    sizes: Sequence[int] = ()  # negative for a free
    time_of: Callable[[int], int] = int  # perf_counter_ns, by index
    addresses: Sequence[int] | None = None
    asked: Sequence[int] | None = None  # where the allocator rounds sizes up
    complete: bool = False  # each free is of a block that the source has reported
    levels_only: bool = False  # `sizes` are samples of the whole level, and stand for no blocks
    state: Mapping[int, Held] | None = None  # all blocks after these events, where the source can tell
    gap: Gap | None = None
    # Levels from before these events, of steps that repeated earlier ones and left the blocks as they were.
    passed: Batch | None = None


class Source(Protocol):
    """The recorder makes every call but `poll` under its lock."""

    def poll(self) -> bool:
        """Called often and from any thread. True if a read cannot wait for the cell's own thread."""

    def due(self) -> bool:
        """Whether a read on the cell's thread is worth its cost now."""

    def read(self) -> Mapping[str, Batch] | None:
        """By device. None if nothing can be read from this thread, or at this moment."""

    def finish(self) -> Mapping[str, Batch]:
        """The last read."""
