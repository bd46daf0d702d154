"""What all cells of a kernel share: settings, outputs, the sidecar and the cell index."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from IPython.core.interactiveshell import InteractiveShell

from nbmem.cleanup import Cleanup
from nbmem.ipython.config import configured, settings_of
from nbmem.ipython.mentions import is_concerned
from nbmem.ipython.scope import CellIndex, NotebookScope
from nbmem.patching import Patch
from nbmem.records.public.finding import Finding
from nbmem.records.public.report import ReportData
from nbmem.records.settings import Settings
from nbmem.tracker.findings import Repeats, ReportFindings, with_findings
from nbmem.tracker.front import Front

if TYPE_CHECKING:
    from nbmem.ipython.display import Presenter
    from nbmem.sampler.service import Sampler
    from nbmem.tensors.running.across_cells import Streaks
    from nbmem.tensors.watch import CensusCache


class Notebook(Front):
    checks_loaders = True

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__()
        self.shell = shell
        self.config = configured(shell.config)
        self._settings = settings_of(self.config)  # a cell asks for them often
        self.config.observe(self._configured)
        self.index = CellIndex(shell)
        self.repeats = Repeats()
        self.cache: CensusCache | None = None  # the last census, while no untracked code has run since
        self._pid = os.getpid()

    @functools.cached_property
    def presenter(self) -> Presenter:
        from nbmem.ipython.display import Presenter

        return Presenter(self.shell, self.settings)

    @functools.cached_property
    def sampler(self) -> Sampler:
        from nbmem.sampler.service import Sampler

        return Sampler(self.settings)

    @functools.cached_property
    def streaks(self) -> Streaks:
        from nbmem.tensors.running.across_cells import Streaks

        return Streaks()

    @property
    def guarded(self) -> bool:
        return "sampler" in vars(self) and self.sampler.guarded

    def settings(self) -> Settings:
        return self._settings

    def _configured(self, change: object) -> None:
        self._settings = settings_of(self.config)

    def scope(self, filename: str | None = None) -> NotebookScope:
        return NotebookScope(self.shell, self.index, filename, self.earlier)

    def cell_source(self, number: int) -> str:
        return self.index.source(number)

    def sink(self) -> ReportFindings:
        return ReportFindings(self.settings, True, self.announce)

    def show(self, report: ReportData, shown: Collection[Finding] = ()) -> None:
        if os.getpid() != self._pid:
            # A forked rank inherits this object, but not a working channel for widgets.
            super().show(report, shown)
            return
        if report.kind == "memtrack":
            # Old warnings are only left off the screen: code that reads the block's report still gets them.
            concerns = functools.partial(is_concerned, report)
            report = with_findings(report, self.repeats.worth_saying(report.findings, concerns))
        self.presenter.finish(report, shown=shown)

    def repeat_missed(self) -> None:
        if "presenter" in vars(self):
            self.presenter.repeat_missed()

    def announce(self, findings: Sequence[Finding]) -> None:
        self.presenter.findings(findings)

    def progress(self, fraction: float, text: str) -> None:
        self.presenter.progress(fraction, text)

    def end_progress(self) -> None:
        self.presenter.end_progress()

    @contextlib.contextmanager
    def without_displays(self) -> Iterator[None]:
        """IPython's `capture_output` swaps the publisher for one on which Output widgets fail."""
        with contextlib.closing(Cleanup()) as undo:
            for name in ("publish", "clear_output"):
                Patch(self.shell.display_pub, name, lambda *arguments, **options: None, undo)
            yield

    def close(self) -> None:
        self.cache = self.earlier.latest = self.earlier.identities = None
        try:
            if "sampler" in vars(self):
                self.sampler.close()
        finally:
            if "presenter" in vars(self):
                self.presenter.close()
