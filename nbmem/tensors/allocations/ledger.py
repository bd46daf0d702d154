"""One device's running total of bytes, with its highest point and what was alive then."""

from __future__ import annotations

import bisect
import collections
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

from nbmem.tensors.allocations.alive import Alive, Allocation, Part
from nbmem.tensors.allocations.events import Batch, Gap, Held
from nbmem.tensors.allocations.follower import UNKNOWN_LINE, Follower
from nbmem.tensors.allocations.levels import Outline, outline_at, outline_of, summarise
from nbmem.tensors.allocations.moments import Moments
from nbmem.tensors.allocations.step import Step
from nbmem.tensors.allocations.steps import OVERALL, High, Steps
from nbmem.tensors.census.storages import Role, Storage

Point = tuple[int, int]  # perf_counter_ns, bytes
# Events without addresses are followed one by one if they are few, or around a clearly higher peak.
_FEW_EVENTS, _CLEARLY_HIGHER, _BATCHES_AFTER_PEAK = 1_000, 1.02, 1


class Ledger:
    """The total and its peak follow every event. What the peak was made of is known as of `known_peak`,
    the highest point among the events that were followed one by one."""

    def __init__(
        self, device: str, blocks: Sequence[Storage], parts: Mapping[Role, int], moments: Moments
    ) -> None:
        """`blocks` are alive at the start, and `parts` sums them."""
        self.level = self.peak = self.known_peak = sum(parts.values())
        self.peak_time: int | None = None
        self.peak_line: int | None = None
        self.gaps: list[Gap] = []
        self.by_size_only = False  # whether some events came without addresses
        self.overstated = False  # whether a gap has said so
        self.unseen = self.unseen_parameters = 0  # bytes left at the end that no event made
        self._moments, self.alive = moments, Alive(blocks, parts)
        self.steps = Steps(self.alive, self.level, moments.phases.at(0))
        self._follower = Follower(device, self.alive, self.steps, moments)
        self._owed_batches = 0  # to follow still, so that the blocks of the peak are seen to end
        self._loop: tuple[int | None, list[int]] | None = None  # its line, and the sizes of one round
        self._begun = False

    @property
    def missed_free(self) -> bool:
        return self._follower.missed_free

    def take(self, batch: Batch, until: int = 0) -> list[Point]:
        """Returns points for the timeline. No event from before the moment `until` is still to come."""
        self.steps.drop_if_torn()
        points = self._pass_over(batch.passed) if batch.passed else []
        if not batch.sizes:
            self._follow(batch, until)
        else:
            for piece, end in self._pieces(batch, max(until, batch.time_of(len(batch.sizes) - 1))):
                outline = self._outline(piece, end)
                self.level, top = outline[len(piece.sizes) - 1], max(outline, key=outline.__getitem__)
                self._raise_peak(outline[top], piece.time_of(top))
                points += [(piece.time_of(index), level) for index, level in outline.items()]
        if batch.state is not None:
            self._adopt(batch.state)
            points.append((time.perf_counter_ns(), self.level))
        if batch.gap is not None:
            self._note(batch.gap)
        self._begun = True
        return points

    def _pass_over(self, passed: Batch) -> list[Point]:
        moment = passed.time_of(len(passed.sizes) - 1)
        self.steps.take_all(cut_short=True)
        self.steps.resume(self.level, self._moments.phases.at(moment))
        self._follower.known_until = max(self._follower.known_until, moment)
        return [(passed.time_of(index), passed.sizes[index]) for index in outline_of(passed.sizes)]

    def _note(self, gap: Gap) -> None:
        """Of gaps with one reason, only the one with the highest ceiling matters."""
        self.overstated |= gap.overstated
        same = [gap, *(other for other in self.gaps if other.why == gap.why)]
        worst = max(same, key=lambda one: (one.ceiling is None, one.ceiling))
        self.gaps = [*(other for other in self.gaps if other.why != gap.why), worst]

    def _pieces(self, batch: Batch, until: int) -> Iterator[tuple[Batch, int]]:
        """The batch, cut around its traced steps, each piece with the moment at which it ends.

        Following events one by one is slow, and only the pieces with traced steps need it.
        """
        start, events = 0, range(len(batch.sizes))
        if batch.addresses is None and not batch.levels_only and len(events) > _FEW_EVENTS:
            for moment in self._moments.borders_of_labelled_steps(self._follower.known_until, until):
                if start < (stop := bisect.bisect(events, moment, key=batch.time_of)) < len(events):
                    yield _part(batch, start, stop), moment
                    start = stop
        yield _part(batch, start, len(events)) if start else batch, until

    def _outline(self, batch: Batch, until: int) -> Outline:
        if batch.addresses is not None:
            return self._follow(batch, until)
        if batch.levels_only:
            self._follower.known_until = until
            return outline_at(range(len(batch.sizes)), batch.sizes)
        levels, outline, counts, period = summarise(batch.sizes, self.level)
        self.by_size_only = True
        self.alive.forget_addresses({-size for size in counts if size < 0})
        net = {size: counts[size] - counts[-size] for size in set(map(abs, counts))}
        strangers = any(len(self.alive.by_size.get(size, ())) < -count for size, count in net.items())
        owed, self._owed_batches = self._owed_batches, max(0, self._owed_batches - 1)
        if max(map(levels.__getitem__, outline)) > _CLEARLY_HIGHER * self.known_peak:
            self._owed_batches = _BATCHES_AFTER_PEAK
        labels = self._moments.labels_between(self._follower.known_until, until)
        is_few = not self._is_same_loop(batch, period) and len(levels) <= _FEW_EVENTS
        if strangers or owed or labels or self._owed_batches or is_few:
            return self._follow(batch, until)
        self._follower.apply_net(batch, net, levels[-1], until)
        return {index: levels[index] for index in outline}

    def _is_same_loop(self, batch: Batch, period: int | None) -> bool:
        """As in the last batch. A loop on a GPU makes only a few scalars on the CPU, in batch after batch."""
        line = self._moments.line_at(batch.time_of(len(batch.sizes) - 1))
        last, self._loop = self._loop, (line, sorted(batch.sizes[:period])) if period else None
        return last is not None and last == self._loop

    def _follow(self, batch: Batch, until: int) -> Outline:
        outline = self._follower.follow(batch, until)
        self.known_peak = max(self.known_peak, max(outline.values(), default=0))
        return outline

    def _adopt(self, state: Mapping[int, Held]) -> None:
        """Go on from the allocator's own list of blocks."""
        alive, steps = self.alive, self.steps
        steps.take_all(cut_short=True)
        known = {address: alive.at(address) for address in alive.addresses()}
        alive.by_address.clear()
        for address, (size, asked) in state.items():
            allocation = known.get(address)
            if allocation is None or allocation.asked != asked:
                allocation = Allocation(size, asked, steps.clock if self._begun else -1)
            allocation.size, alive.by_address[address] = size, allocation
        for address, allocation in known.items():
            if allocation is not None and alive.by_address.get(address) is not allocation:
                allocation.last = steps.clock
        self.level = sum(held.size for held in state.values())
        steps.resume(self.level, steps.span)
        if not self._begun:
            self.peak = self.known_peak = self.level
            steps.highs.clear()
        self.known_peak = max(self.known_peak, self.level)
        self._raise_peak(self.level, time.perf_counter_ns())

    def _raise_peak(self, level: int, moment: int) -> None:
        if level > self.peak:
            self.peak, self.peak_time, self.peak_line = level, moment, self._moments.line_at(moment)

    def tag(self, places: Iterable[tuple[int, int]], role: Role) -> None:
        """Give a role to the blocks at these addresses, of these sizes."""
        self.alive.tag(places, role)

    def is_new(self, address: int) -> bool:
        """Whether the block there is known to have been made since the start."""
        allocation = self.alive.by_address.get(address)
        return allocation is not None and allocation.made is not None

    def addresses(self) -> list[int]:
        """Of the blocks alive that were made or touched since the start."""
        return list(self.alive.by_address)

    def settle(self, blocks: Sequence[Storage], rest: Part) -> dict[int, int | None]:
        """Take the survivors' roles from the census, and give their lines by address.

        Survivors that the census lacks become `rest`.
        """
        self.steps.finish()
        lines, unmatched = self.alive.match(blocks)
        self.unseen = sum(block.bytes for block in unmatched)
        self.unseen_parameters = sum(block.bytes for block in unmatched if block.role == "parameters")
        for allocation in self.alive:
            allocation.part = allocation.part or rest
        return {address: None if line == UNKNOWN_LINE else line for address, line in lines.items()}

    def parts(self, high: High | None = None) -> collections.Counter[Part]:
        """At that point, or else of `known_peak`, as far as they are known. Only after `settle`."""
        high = high or self.steps.highs[OVERALL]
        sums = self.alive.untouched_parts.copy()
        for allocation in self.alive_after(high.step, high.events):
            sums[high.step.part_of(allocation, high.events)] += allocation.asked
            sums["workspace"] += allocation.size - allocation.asked
        return sums

    def alive_after(self, step: Step, events: int) -> list[Allocation]:
        """But for the older blocks that nothing has touched."""
        older = (block for block in self.alive.touched if block.last >= step.first + events)
        return [*step.alive_after(events), *older]


def _part(batch: Batch, start: int, stop: int) -> Batch:
    """Of one that has only sizes."""
    return Batch(batch.sizes[start:stop], lambda index: batch.time_of(start + index))
