"""What can be told about blocks from their sizes alone, for events that have no addresses."""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Callable, Sequence

from nbmem.tensors.profiler import Totals

_LARGE = 64 * 1024
Death = tuple[int, int]  # of a block from before the start: perf_counter_ns, bytes


class Sizes:
    """Follows the blocks that were made since the start."""

    def __init__(self) -> None:
        self._alive: collections.Counter[int] = collections.Counter()
        self._lines: dict[int, list[int | None]] = collections.defaultdict(list)

    def count(self, size: int) -> None:
        """One event, whose size is negative for a free."""
        self._alive[abs(size)] += 1 if size > 0 else -1

    def keep_line(self, size: int, line: int | None) -> None:
        self._lines[size].append(line)

    def forget_line(self, size: int) -> None:
        if lines := self._lines.get(size):
            lines.pop()

    def lines(self) -> dict[int, int | None]:
        """By size, where all that are left of that size came from one line."""
        return {size: lines[0] for size, lines in self._lines.items() if len(set(lines)) == 1}

    def take(
        self, totals: Totals, deaths: Sequence[Death], line_at: Callable[[int], int | None]
    ) -> list[int]:
        """Returns how each event moved the total, with every death counted once."""
        places = [(_place(totals, moment), size) for moment, size in deaths]
        moves = self._without_reports(totals.sizes, places) if places else totals.sizes
        counts = collections.Counter(moves)
        for size, count in counts.items():
            self._alive[abs(size)] += count if size > 0 else -count
        if max(map(abs, counts)) >= _LARGE:
            for index in self._large_survivors(moves):
                self.keep_line(moves[index], line_at(index))
        for at, size in places:
            moves[at] -= size
        return moves

    def _without_reports(self, sizes: list[int], places: list[tuple[int, int]]) -> list[int]:
        """Blank the allocator's own reports of those deaths, each of which comes just after ours.

        It reports an older block if it saw its start. It also does if it saw the start, but not the
        end, of any earlier block at that address, and then it gives that block's size.
        """
        moves, suspects = list(sizes), set()
        for at, size in places:
            near = [index for index in (at, at + 1, at - 1) if 0 <= index < len(moves)]
            suspects.update(near)
            if (report := next((index for index in near if moves[index] == -size), None)) is not None:
                moves[report] = 0
        alive, doubtful = self._alive.copy(), collections.defaultdict(list)
        for index, size in enumerate(moves):
            alive[abs(size)] += 1 if size > 0 else -1
            if size < 0 and index in suspects:
                doubtful[size].append(index)
            if size < 0 and alive[-size] < 0 and doubtful[size]:  # more have ended than were made
                moves[doubtful[size].pop()] = 0
                alive[-size] += 1
        return moves

    def _large_survivors(self, sizes: list[int]) -> list[int]:
        """Their indices, if each free ends the latest allocation of its size."""
        made: dict[int, list[int]] = collections.defaultdict(list)
        for index, size in [pair for pair in enumerate(sizes) if not -_LARGE < pair[1] < _LARGE]:
            if size > 0:
                made[size].append(index)
            elif made[-size]:
                made[-size].pop()
            else:
                self.forget_line(-size)
        return list(itertools.chain.from_iterable(made.values()))


def _place(totals: Totals, moment: int) -> int:
    """The index of the first event after `moment`, or else of the last."""
    count = len(totals.sizes)
    return min(count - 1, bisect.bisect(range(count), moment, key=totals.time_of))
