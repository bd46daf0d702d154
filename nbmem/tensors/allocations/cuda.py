"""CUDA's events, from the allocator's memory history, which covers every thread and card."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

from nbmem.cleanup import Cleanup
from nbmem.tensors.allocations.cuda_card import Card, Snapshot
from nbmem.tensors.allocations.events import Batch, Gap
from nbmem.tensors.allocations.threads import may_share_a_card
from nbmem.torch_private import calls
from nbmem.torch_private.history import CAPACITY, History

_TOO_LONG = "your own memory history is on, and it is too long to read again"
_LEAST_READ = 12_000  # entries
_EARLY, _TRIES = 0.7, 6  # from what share of that, and how often, the counters are asked
_PROOF = 6_000  # entries with no delayed free, after which completions are no longer recorded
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
        self._tries, self._risen = _TRIES, False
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

    def due_at_step(self) -> bool:
        return self._unread >= (_EARLY if self._tries else 1) * self._worth_reading()

    def is_worth_reading_at_step(self) -> bool:
        """After `due_at_step`. A round may span several steps, so its end is looked for a little early."""
        if self._unread >= self._worth_reading():
            return True
        self._tries -= 1
        may_pass_over = self.may_pass_over and not self._length and len(busy := self._polled_busy) == 1
        return may_pass_over and busy[0].may_have_only_rounds()

    def read(self, *, always: bool = False) -> dict[str, Batch]:
        self.poll()
        if not self._started or not (always or self._unread or self._switched):
            return {}
        sizes = self._take_sizes()
        if self._length > _LONGEST_TRACE and not self._switched:
            return {card.device: card.skip(Gap(_TOO_LONG)) for card in self._cards if card.unread()}
        return self._read(sizes)

    def _read(self, sizes: list[int] | None) -> dict[str, Batch]:
        history, switched, self._switched = self._history, self._switched, False
        history.switch_on()
        alone = threading.get_ident() == self._thread and not calls.in_backward(self._torch)
        alone = alone and not may_share_a_card()
        clears = alone and history.ours and history.can_clear
        busy = list(filter(Card.unread, self._cards))
        if sizes is None or len(busy) != 1 or not busy[0].has_only(sizes):
            sizes = None
        may_pass_over = clears and self.may_pass_over and not switched
        if rounds := busy[0].rounds_in(sizes) if sizes and may_pass_over else []:
            history.clear(completions=history.has_completions)
        if clears and self._regular < _PROOF:
            sizes = None  # only a replay notices a delayed free
        snapshot = Snapshot.take(history, self._torch.cuda.device_count(), alone)
        traces = snapshot.traces
        self._cards += [Card(index, history) for index in range(len(self._cards), len(traces))]

        def take(card: Card) -> Batch:
            if switched:
                return card.restart(snapshot)
            if rounds:
                return card.pass_over(snapshot, rounds if card in busy else [])
            return card.read(
                snapshot, sizes if card in busy else None, learn=may_pass_over and len(busy) == 1
            )

        batches = {card.device: take(card) for card in self._cards}
        self._unread, self._length = 0, max(map(len, traces), default=0)
        self._tries, self._risen = _TRIES, False
        if clears:
            # A third of all entries only say that a free has completed, which matters only across streams.
            self._regular += self._length
            regular = self._regular >= _PROOF and not any(card.irregular for card in self._cards)
            history.clear(completions=not regular)
            self._length = 0
            for card in self._cards:
                card.cleared = True
        return batches

    def finish(self) -> dict[str, Batch]:
        batches = self.read(always=True)  # the counters could have been reset in a way that is not watched
        for card in self._cards:
            if card.device in batches and (gap := card.final_mismatch()):
                batches[card.device] = dataclasses.replace(batches[card.device], gap=gap)
        return batches
