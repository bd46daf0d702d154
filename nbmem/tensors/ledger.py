"""One device's running total of tensor bytes, with its highest point and what was alive then."""

from __future__ import annotations

import bisect
import collections
import itertools
import operator
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nbmem.tensors.blocks import Block, Role
from nbmem.tensors.lines import Stamp
from nbmem.tensors.profiler import Event, Totals
from nbmem.tensors.sizes import Sizes

_NEVER = 1 << 62
_STRETCHES = 8
_ADDRESS = operator.attrgetter("address")
Point = tuple[int, int]  # perf_counter_ns, bytes


@dataclass(slots=True, eq=False)
class Allocation:
    size: int
    line: int | None = None
    role: Role | None = None
    backward: bool = False  # made during a backward pass
    born: int = -1  # in events; -1 for one from before the start
    died: int = _NEVER


class Ledger:
    """Takes events with addresses, or when those come too fast, only their sizes.

    Either way the total and its peak are exact. What the peak was made of is known from the highest
    point among the events with addresses.
    """

    def __init__(self, blocks: Sequence[Block], parts: Mapping[Role, int]) -> None:
        """`parts` sums the `blocks` that are alive at the start."""
        self.level = self.peak = self.known_peak = sum(parts.values())
        self.peak_time: int | None = None
        self.peak_line: int | None = None
        self.thinned = False  # whether some events came without addresses
        # There may be very many blocks from before the start, so each gets an allocation only when touched.
        self._resting = dict(zip(map(_ADDRESS, blocks), blocks, strict=True))
        self._resting_parts = collections.Counter(parts)
        self._live: dict[int, Allocation] = {}
        self._at_peak: list[Allocation] = []
        self.unseen_parameters = 0  # bytes of those left at the end that no event made
        self._count = 0
        self._watchers: list[weakref.ref[object]] = []
        self._watched: list[int] = []  # their addresses
        self._by_watcher: dict[int, int] = {}
        self._woken: dict[int, Allocation] = {}
        self._deaths: collections.deque[tuple[int, int]] = collections.deque()
        self._sizes = Sizes()
        self._earlier: dict[int, Allocation] = {}  # those that were alive when addresses stopped

    def watch(self) -> None:
        """The CPU's allocator does not report the end of a block that it made unobserved."""
        deaths = self._deaths

        def died(watcher: object) -> None:
            deaths.append((time.perf_counter_ns(), id(watcher)))

        storages = [block.ref and block.ref() for block in self._resting.values()]
        alive = list(map(operator.is_not, storages, itertools.repeat(None)))
        self._watched = list(itertools.compress(self._resting, alive))
        self._watchers = list(map(weakref.ref, itertools.compress(storages, alive), itertools.repeat(died)))

    def _at(self, address: int) -> Allocation | None:
        if (block := self._resting.pop(address, None)) is not None:
            self._live[address] = self._woken[address] = Allocation(block.bytes, role=block.role)
            self._at_peak.append(self._live[address])
            self._resting_parts[block.role] -= block.bytes
        return self._live.get(address)

    def close(self) -> None:
        self._watchers.clear()
        self._deaths.clear()

    def take(self, events: list[Event], stamps: list[Stamp]) -> list[Point]:
        """`stamps` starts with the line that was running before them. Returns points for the timeline."""
        moves: list[tuple[int, int, Allocation] | Event] = [*self._take_deaths(), *events]
        moves.sort(key=lambda move: move[0])
        starts = [stamp[0] for stamp in stamps]
        levels, gone, top = [], [], None
        for move in moves:
            self._count += 1
            if not isinstance(move, Event):
                gone.append(self._bury(move[1], move[2]))
            elif move.size < 0:
                gone.append(self._free(move))
            else:
                line = stamps[max(0, bisect.bisect(starts, move.time) - 1)][1]
                self._allocate(move, line)
                # After a stretch without addresses, a later step of the same height is better known.
                if self.level > self.known_peak or (self.thinned and self.level == self.known_peak):
                    self.known_peak, top = self.level, self._count
                    self._raise_peak(self.level, move.time, line)
            levels.append(self.level)
        if top is not None:
            alive = itertools.chain(self._live.values(), filter(None, gone))
            self._at_peak = [allocation for allocation in alive if allocation.born <= top < allocation.died]
        return [(moves[index][0], levels[index]) for index in _outline(levels)]

    def _allocate(self, event: Event, line: int | None) -> None:
        stale = self._at(event.address)
        if stale is not None and not self.thinned:  # another thread freed it
            self._end(stale)
        self._live[event.address] = Allocation(event.size, line, None, event.backward, self._count)
        self._sizes.count(event.size)
        self.level = self.level + event.size if event.total is None else event.total

    def _free(self, event: Event) -> Allocation | None:
        allocation = self._at(event.address)
        self._live.pop(event.address, None)
        if allocation is None or allocation.born >= 0:
            self._sizes.count(event.size)
            if allocation is not None and self.thinned and allocation.size != -event.size:
                allocation = None  # it ended among the sizes, and its address was used again
        if allocation is not None:
            self._end(allocation)
            if allocation.role is None:
                allocation.role = _ROLES[allocation.backward, event.backward]
        elif self.thinned:
            self.level += event.size
            self._sizes.forget_line(-event.size)
        if event.total is not None:
            self.level = event.total
        return allocation

    def _bury(self, address: int, allocation: Allocation) -> Allocation | None:
        if allocation.died != _NEVER:
            return None
        self._end(allocation)
        if self._live.get(address) is allocation:
            self._live[address] = Allocation(0, role="other")  # absorbs the allocator's report, if one comes
        return allocation

    def _end(self, allocation: Allocation) -> None:
        if allocation.died == _NEVER:
            allocation.died = self._count
            self.level -= allocation.size

    def take_totals(self, totals: Totals, stamps: list[Stamp]) -> list[Point]:
        self.lose_addresses()
        sizes, time_of = totals
        if not sizes:
            return []
        starts = [stamp[0] for stamp in stamps]

        def line_at(index: int) -> int | None:
            return stamps[max(0, bisect.bisect(starts, time_of(index)) - 1)][1]

        deaths = []
        for moment, address, allocation in self._take_deaths():
            if allocation.died == _NEVER:
                allocation.died = self._count
                self._live.pop(address, None)
                deaths.append((moment, allocation.size))
        levels = list(itertools.accumulate(self._sizes.take(totals, deaths, line_at), initial=self.level))[1:]
        self.level, top = levels[-1], levels.index(max(levels))
        self._raise_peak(levels[top], time_of(top), line_at(top))
        return [(time_of(index), levels[index]) for index in _outline(levels)]

    def lose_addresses(self) -> None:
        """From here on, a block made since the start may end unseen."""
        self.thinned = True
        for address, allocation in list(self._live.items()):
            if not allocation.size:  # it waited for a report that never came
                del self._live[address]
            elif allocation.born >= 0 and allocation.role not in ("parameters", "optimizer"):
                self._earlier[address] = self._live.pop(address)
                self._sizes.keep_line(allocation.size, allocation.line)

    def _take_deaths(self) -> list[tuple[int, int, Allocation]]:
        deaths = []
        for _ in range(len(self._deaths)):
            moment, watcher = self._deaths.popleft()
            self._by_watcher = self._by_watcher or dict(
                zip(map(id, self._watchers), self._watched, strict=True)
            )
            self._at(address := self._by_watcher[watcher])
            deaths.append((moment, address, self._woken[address]))
        return deaths

    def _raise_peak(self, level: int, moment: int, line: int | None) -> None:
        if level > self.peak:
            self.peak, self.peak_time, self.peak_line = level, moment, line

    def tag(self, address: int, role: Role) -> None:
        if allocation := self._at(address):
            allocation.role = role

    def settle(self, blocks: Sequence[Block]) -> dict[int, int | None]:
        """Take the survivors' roles from the census, and give their lines by address."""
        lines, by_size = {}, self._sizes.lines()
        borrowed = any(block.borrowed for block in blocks)
        starts = sorted({*self._earlier, *self._live, *self._resting}) if borrowed else []
        for block in blocks:
            allocation = self._under(block, starts)
            if allocation is not None:
                lines[block.address] = allocation.line
                if allocation.role in (None, "other"):
                    allocation.role = block.role
                continue
            if block.role == "parameters":
                self.unseen_parameters += block.bytes
            lines[block.address] = by_size.get(block.bytes)
        return lines

    def _under(self, block: Block, starts: list[int]) -> Allocation | None:
        """The allocation that a block is, or is a part of, as each weight is of its mapped file."""
        inside = block.borrowed and (at := bisect.bisect(starts, block.address))
        address = starts[at - 1] if inside else block.address
        allocation = self._at(address) or self._earlier.get(address)
        if allocation is None or block.address + block.bytes > address + allocation.size:
            return None
        # An accelerator's allocator rounds sizes up.
        return allocation if inside or allocation.size == block.bytes or block.device != "cpu" else None

    def parts(self) -> collections.Counter[Role]:
        """Of `known_peak`, as far as they are known."""
        sums = self._resting_parts.copy()
        for allocation in self._at_peak:
            sums[allocation.role or "other"] += allocation.size
        return sums


# By whether a block was made, and whether it was freed, during a backward pass.
_ROLES: dict[tuple[bool, bool], Role] = {
    (False, True): "activations",
    (True, False): "gradients",
    (True, True): "temporaries",
    (False, False): "temporaries",
}


def _outline(levels: list[int]) -> Sequence[int]:
    """The indices that keep the curve's shape: the lowest and highest of each stretch, and the end."""
    if len(levels) <= 4 * _STRETCHES:
        return range(len(levels))
    width, keep = -(-len(levels) // _STRETCHES), {len(levels) - 1}
    for start in range(0, len(levels), width):
        stretch = levels[start : start + width]
        keep |= {start + stretch.index(min(stretch)), start + stretch.index(max(stretch))}
    return sorted(keep)
