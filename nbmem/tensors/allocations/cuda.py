"""CUDA's events, from the allocator's memory history, which covers every thread and card."""

from __future__ import annotations

import collections
import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any

from nbmem.cleanup import Cleanup
from nbmem.tensors.allocations.cuda_card import Card, Snapshot
from nbmem.tensors.allocations.cuda_rounds import Round
from nbmem.tensors.allocations.events import Batch, Gap
from nbmem.tensors.allocations.threads import may_share_a_card
from nbmem.torch_private import calls
from nbmem.torch_private.history import CAPACITY, History

_TOO_LONG = "your own memory history is on, and it is too long to read again"
_LEAST_READ = 12_000  # entries
_EARLY, _TRIES = 0.7, 6  # from what share of that, and how often, the counters are asked
_LEAST_UNDELAYED = 6_000  # entries with no delayed free, after which completions are no longer recorded
_LONGEST_TRACE = 300_000


class CudaSource:
    """The history is a ring, and a read copies all of it.

    So ours is emptied after each read, if no other thread could allocate in between. Otherwise a read goes
    on from where the last one ended, and waits until at least half of the ring is new.

    Most loops soon make the same blocks at the same addresses in each step. At the end of one, the sizes
    from the CPU's profiler can show that only more such steps have come. The ring is then emptied unread.
    """

    def __init__(
        self,
        torch: Any,
        undo: Cleanup,
        read_now: Callable[[], None],
        take_sizes: Callable[[], list[int] | None],
    ) -> None:
        """`read_now` has the recorder call `read`.

        `take_sizes` gives the sizes of the cell's thread's events on any card since its last call.
        """
        self._torch, self._thread, self._take_sizes = torch, threading.get_ident(), take_sizes
        self.may_pass_over = False  # the recorder sets it for a read whose stretch has no labels to take in
        self._cards: list[Card] = []
        self._polled_busy: list[Card] = []  # those that had unread entries at some recent moment
        self._started = torch.cuda.is_initialized()
        self._unread = self._length = 0  # the most on any card
        self._step_ends: collections.deque[int] = collections.deque(maxlen=_LEAST_READ)  # since the last read
        self._sizes: list[int] | None = []  # likewise, as far as they have been taken
        self._tries, self._risen, self._is_early = _TRIES, False, False
        self._regular = 0  # entries that have been read and cleared
        self._switched = True  # whether the history may have begun anew since the last read

        def switched() -> None:
            self._switched = True
            read_now()

        def started() -> None:
            self._started = bool(torch.cuda.default_generators)  # they are made by a start that succeeds
            read_now()

        self._history = History(torch, undo, read_now, switched)
        calls.on_cuda_start(torch, undo, started)
        calls.on_counter_reset(torch, undo, read_now, self._count_afresh)

    def _count_afresh(self) -> None:
        for card in self._cards:
            card.count_afresh()

    def start_over(self) -> None:
        """After a read that was cut short, go on from the allocator's own list of blocks."""
        self._switched = True

    def poll(self) -> bool:
        unread = {card: card.unread() for card in self._cards}
        self._unread, self._polled_busy = max(unread.values(), default=0), list(filter(unread.get, unread))
        # Reading a rise soon lets the tracer see the steps that caused it. The user's ring may be long.
        self._risen = self._history.ours and any(card.has_risen() for card in self._polled_busy)
        if not self._history.has_completions:  # `unread` counts three entries for a block, and it has two
            self._unread -= self._unread // 3
        return self._unread > (0.7 * CAPACITY if self._history.ours else 1.4 * self._worth_reading())

    def _worth_reading(self) -> int:
        return max(_LEAST_READ, self._length // 2)

    def due(self) -> bool:
        """On a ring that we empty, it waits longer: only a read at a step's end can leave repeats unread."""
        return self._risen or self._unread >= (1 if self._length else 1.4) * self._worth_reading()

    def stepped(self) -> bool:
        """Called at the end of each optimizer's step. Returns whether a read may be due."""
        self._step_ends.append(time.perf_counter_ns())
        return self._unread >= (_EARLY if self._tries else 1) * self._worth_reading()

    def is_worth_reading_at_step(self) -> bool:
        """After `stepped`. A round may span several steps, so its end is looked for a little early."""
        self._is_early = self._unread < self._worth_reading()
        if not self._is_early:
            return True
        self._tries -= 1
        if not self.may_pass_over or self._length or len(busy := self._polled_busy) != 1:
            return False
        return busy[0].may_have_only_rounds()

    def read(self, *, always: bool = False) -> dict[str, Batch] | None:
        self.poll()
        if not self._started or not (always or self._unread or self._switched):
            return {}
        busy = list(filter(Card.unread, self._cards))  # another thread may set `_polled_busy` to an older one
        sizes = self._unread_sizes(busy)
        rounds = busy[0].rounds_in(sizes) if sizes and self.may_pass_over else []
        if self.may_pass_over and self._is_early and not rounds:
            return None
        try:
            if self._length > _LONGEST_TRACE and not self._switched:
                return {card.device: card.skip(Gap(_TOO_LONG)) for card in busy}
            return self._read(busy[0] if len(busy) == 1 else None, sizes, rounds)
        finally:
            self._sizes = []
            self._step_ends.clear()

    def _unread_sizes(self, busy: list[Card]) -> list[int] | None:
        """None unless only one card is busy, and none of its events is missing."""
        earlier, self._sizes = self._sizes, None
        if (later := self._take_sizes()) is None or earlier is None:
            return None
        self._sizes = sizes = earlier + later
        return sizes if len(busy) == 1 and busy[0].has_no_events_beyond(sizes) else None

    def _read(self, busy: Card | None, sizes: list[int] | None, rounds: list[Round]) -> dict[str, Batch]:
        """If only one card is `busy`, its events' `sizes` may be known, and may be nothing but `rounds`."""
        history, switched, self._switched = self._history, self._switched, False
        history.switch_on()
        alone = threading.get_ident() == self._thread and not calls.in_backward(self._torch)
        alone = alone and not may_share_a_card()
        clears = alone and history.ours and history.can_clear
        if passes_over := bool(rounds) and clears and not switched:
            history.clear(completions=history.has_completions)
        if clears and self._regular < _LEAST_UNDELAYED:
            sizes = None  # only a replay notices a delayed free
        snapshot = Snapshot.take(history, self._torch.cuda.device_count(), alone)
        traces = snapshot.traces
        self._cards += [Card(index, history) for index in range(len(self._cards), len(traces))]

        def take(card: Card) -> Batch:
            if passes_over and card is busy:
                return card.pass_over(snapshot, rounds)
            if switched or passes_over:  # either way, the trace is not to be read
                return card.restart(snapshot)
            if card is busy:
                return card.read(snapshot, sizes, list(self._step_ends) if self.may_pass_over else [])
            return card.read(snapshot, None, [])

        batches = {card.device: take(card) for card in self._cards}
        self._unread, self._length = 0, max(map(len, traces), default=0)
        self._tries, self._risen = _TRIES, False
        if clears:
            # A third of all entries only say that a free has completed, which matters only across streams.
            self._regular += self._length
            regular = self._regular >= _LEAST_UNDELAYED and not any(card.irregular for card in self._cards)
            history.clear(completions=not regular)
            self._length = 0
            for card in self._cards:
                card.cleared = True
        return batches

    def finish(self) -> dict[str, Batch]:
        batches = self.read(always=True) or {}  # the counters may have been reset in an unwatched way
        for card in self._cards:
            if card.device in batches and (gap := card.final_mismatch()):
                batches[card.device] = dataclasses.replace(batches[card.device], gap=gap)
        return batches
