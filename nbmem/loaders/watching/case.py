"""One loader under the probe: its tally, and its line to the rules while the cell still runs."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from nbmem.host.limits import limits
from nbmem.loaders.watching import holders, iterators
from nbmem.loaders.watching.meters import Meters, Pace
from nbmem.loaders.watching.tally import Tally
from nbmem.records.evidence import Desk, Evidence
from nbmem.records.finding import Finding
from nbmem.records.watch import LoaderEvidence
from nbmem.scope import Scope

_IDENTITY = ("name", "num_workers", "batch_size", "prefetch_factor", "start_method", "dataset_type")


class Case:
    def __init__(self, tally: Tally, scope: Scope, desk: Desk, free_descriptors: Callable[[], None]) -> None:
        self.tally, self.desk, self.free_descriptors = tally, desk, free_descriptors
        self.meters = Meters(tally)
        self.loader: Callable[[], Any] = lambda: None
        self.thread = threading.get_ident()  # the cell's
        self._scope = scope
        self._dataset: int | None = None
        self._pace = Pace(0.25)

    def continues(self, loader: object, settings: LoaderEvidence) -> bool:
        """Whether a pass over `loader` belongs here: it is this loader, or a like one in its place."""
        ours, known = self.tally.settings, self.loader()
        same = all(getattr(ours, name) == getattr(settings, name) for name in _IDENTITY)
        return same and (
            known is loader or (known is None and ours.dataset_length == settings.dataset_length)
        )

    def follow(self, loader: object, dataset: object, settings: LoaderEvidence) -> None:
        if loader is not None:
            self.loader = weakref.ref(loader)
        if self._dataset not in (None, id(dataset)):
            self.tally.workers.clear()  # what they drew says nothing about another dataset
        self._dataset = id(dataset)
        self.tally.note(dataset_length=settings.dataset_length, pass_batches=settings.pass_batches)

    def _findings(self) -> tuple[Finding, ...]:
        return self.desk.judge(Evidence(loaders=(self.tally.evidence(self._scope),), limits=limits()))

    def warn(self, *, urgent: bool = False) -> None:
        """Show what should not wait for the end of the cell: forecasts, wrong data and long waits."""
        tally = self.tally
        # A failure that a worker has met will reach the loop as an exception, and is explained then.
        failing = (tally.failures or tally.exits) and not tally.stalls
        if (self._pace.is_due() or urgent) and not failing and threading.get_ident() == self.thread:
            with self._pace.running():
                found = self._findings()
                self.desk.announce(
                    [each for each in found if each.predicted or each.severity == "error" or each.time]
                )

    def errors(self) -> list[Finding]:
        return [each for each in self._findings() if each.severity == "error"]

    def find_keeper(self, frames: Iterable[FrameType]) -> None:
        if self.tally.settings.keeper is None and self.tally.batches >= 8:
            self.tally.note(keeper=holders.keeper(self._scope, frames))

    def is_named(self, iterator: object) -> bool:
        return any(value is iterator for value in self._scope.variables().values())

    def halt(self, iterator: object) -> None:
        """End its workers, and let its loader start new ones next time."""
        iterators.halt(iterator, at_once=True)
        loader = self.loader()
        if (
            loader is not None
            and iterators.is_persistent(iterator)
            and vars(loader).get("_iterator") is iterator
        ):
            vars(loader)["_iterator"] = None
