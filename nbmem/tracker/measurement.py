"""Runs the collectors around one cell or block, and turns what they saw into its report."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from nbmem.cleanup import Cleanup
from nbmem.faults import shield
from nbmem.host.process import resident
from nbmem.loaders.probe.probe import Probe, ProbeResult
from nbmem.records.evidence.evidence import Evidence
from nbmem.records.evidence.running import RunningEvidence
from nbmem.records.public.host import ProcessUse
from nbmem.records.public.report import Kind, ReportData
from nbmem.records.public.storage_log import StorageLog
from nbmem.records.public.tensors import TensorRow
from nbmem.records.public.timeline import Timeline
from nbmem.sampler.sampling import Sampling
from nbmem.sampler.service import Sampler
from nbmem.scope import Scope
from nbmem.tensors.allocations.lines import LineLog
from nbmem.tensors.identities import identities_of
from nbmem.tensors.running.across_cells import Streaks
from nbmem.tensors.running.watch import WATCHING, RunningWatch
from nbmem.tensors.watch import CensusCache, TensorResult, TensorWatch
from nbmem.tracker.failure import with_ending, with_failure, with_machine
from nbmem.tracker.findings import ReportFindings
from nbmem.tracker.process_peak import process_use
from nbmem.tracker.timeline import annotated, during, joined, with_samples

T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    kind: Kind
    label: str
    source: str = ""
    first_line: int = 1
    detail: bool = False  # the exact peak, with lines
    overrides: Mapping[str, object] | None = None  # not None: probe the loaders
    lines: LineLog | None = None  # for code that was compiled with markers
    early: bool = True  # show findings while it runs
    streaks: Streaks | None = None  # what the notebook's earlier cells have added to


class Measurement:
    """Goes from `start` to either `finish`, which gives the report, or `abandon`, which gives none.

    Those run on the measured code's thread; only `snapshot` is called from others. A collector that fails
    is left out, and the report is made from the rest.
    """

    def __init__(
        self,
        plan: Plan,
        scope: Scope,
        sink: ReportFindings,
        sampler: Sampler | None,
        cache: CensusCache | None = None,
    ) -> None:
        self.plan, self._scope, self._sink = plan, scope, sink
        self._sampler, self._cache = sampler, cache or CensusCache()
        self._first_count: int | None = None
        self._sampling: Sampling | None = None
        self._watch: TensorWatch | None = None
        self._running: RunningWatch | None = None
        self._probe: Probe | None = None
        self._undo = Cleanup()
        self._resident: int | None = None
        self._started, self._clock = time.time(), time.perf_counter()

    def start(self) -> None:
        try:
            self._start()
        except BaseException:
            self.abandon()
            raise

    def _start(self) -> None:
        plan = self.plan
        self._undo.add(self._forget)
        self._undo.add(self._stop_sampling)
        watch = self._watch = TensorWatch(
            self._scope, self._sink.settings, detail=plan.detail, cache=self._cache, lines=plan.lines
        )
        self._undo.add(lambda: _attempt("the tensor count", watch.close))
        if self._sampler is not None:
            with shield("the timeline"), self._sampler.starting():
                _attempt("the tensor count", watch.count)
                # Not often for a probe alone: its workers may want every core, and they are being timed.
                shown = plan.detail or plan.overrides is not None
                self._sampling = self._sampler.begin(
                    self._scope, plan.label, plan.source, detail=shown, often=plan.detail
                )
        with shield("the tensor count"):
            self._first_count = identities_of(self._scope).note(watch.count())
        _attempt("the tensor count", watch.start)
        if plan.kind != "checkpoint":  # a MemTracker's last measurement never ends
            tell = self._sink.warn_early if plan.early else lambda evidence: None
            running = self._running = RunningWatch(self._scope, self._sink.settings.waste_bytes, tell)
            self._undo.add(running.close)
            _attempt(WATCHING, running.start)
        if plan.overrides is not None:
            with shield("the loader probe"):
                self._probe = Probe(plan.overrides, self._scope, self._sink)
                self._undo.add(lambda: self._stop_probe(None))
                self._probe.start()
        self._resident = _attempt("reading process memory", resident)
        self._started, self._clock = time.time(), time.perf_counter()

    def snapshot(self) -> Timeline:
        """The timeline so far. Safe from any thread."""
        sampling, watch = self._sampling, self._watch
        sampled = sampling.snapshot() if sampling else Timeline(self._started)
        return joined(sampled, watch.series() if watch else ())

    @property
    def sampling(self) -> Sampling | None:
        return self._sampling

    def abandon(self) -> None:
        """Stop with no report. It may be called again."""
        self._undo.close()

    def _stop_probe(self, error: BaseException | None) -> ProbeResult | None:
        probe = self._probe
        probed = _attempt("the loader probe", lambda: probe.stop(error)) if probe else None
        self._probe = None
        return probed

    def _stop_sampling(self) -> Timeline | None:
        sampled = _attempt("the timeline", self._sampling.stop) if self._sampling else None
        self._sampling = None
        return sampled

    def _forget(self) -> None:
        self._watch = self._running = None

    def finish(self, error: BaseException | None) -> ReportData:
        try:
            seconds = time.perf_counter() - self._clock
            after = _attempt("reading process memory", resident)
            probed = self._stop_probe(error)
            seen = _attempt(WATCHING, self._running.stop) if self._running else None
            counted = _attempt("the tensor count", self._watch.stop) if self._watch else None
            sampled = self._stop_sampling()
        finally:
            self.abandon()
        if sampled is not None:
            ends = (self._resident, after) if self._resident and after else None
            sampled = during(sampled, self._started, seconds, ends)
        running, epochs = seen or (RunningEvidence(), ())
        evidence = Evidence(
            memory=counted.evidence if counted else None,
            devices=counted.devices if counted else {},
            running=running,
            loaders=probed.loaders if probed else (),
            launches=probed.launches if probed else (),
        )
        evidence = with_machine(with_failure(evidence, error, self._scope, self._sink))
        if self.plan.streaks is not None and counted is not None:
            with shield("comparing with earlier cells"):
                evidence = self._with_streaks(evidence, running, self.plan.streaks, counted)
        with shield("the rules"):
            self._sink.record(self._sink.judge(evidence))
        plan = self.plan
        report = ReportData(
            kind=plan.kind,
            label=plan.label,
            source=plan.source,
            first_line=plan.first_line,
            started=self._started,
            seconds=seconds,
            devices=counted.devices if counted else {},
            tensors=counted.rows if counted else (),
            modules=counted.modules if counted else (),
            process=self._process(after, evidence, sampled),
            growth=counted.growth if counted else None,
            accelerators=evidence.accelerators,
            loaders=probed.uses if probed else (),
            findings=self._sink.findings,
            storages=_attempt("the totals", lambda: self._log(counted.rows)) if counted else None,
            remarks=(
                *(counted.remarks if counted else ()),
                *(probed.remarks if probed else ()),
            ),
        )
        report = with_ending(report, error, self._scope)
        if sampled is None:
            return report
        report = dataclasses.replace(report, devices=with_samples(report.devices, sampled))
        timeline = joined(sampled, counted.series if counted else (), seconds)
        return dataclasses.replace(
            report, timeline=annotated(timeline, report, probed.marks if probed else epochs)
        )

    def _with_streaks(
        self, evidence: Evidence, running: RunningEvidence, streaks: Streaks, counted: TensorResult
    ) -> Evidence:
        least, free = (
            self._sink.settings.waste_bytes,
            evidence.limits.memory_free if evidence.limits else None,
        )
        lasting = streaks.after_cell(self._scope, counted.rows, counted.growth, least, free)
        running = dataclasses.replace(running, growing=(*running.growing, *lasting))
        return dataclasses.replace(evidence, running=running)

    def _log(self, rows: tuple[TensorRow, ...]) -> StorageLog | None:
        if self._first_count is None or self._cache.latest is None:
            return None
        identities = identities_of(self._scope)
        return identities.take(self._first_count, identities.note(self._cache.latest, rows))

    def _process(self, after: int | None, evidence: Evidence, sampled: Timeline | None) -> ProcessUse | None:
        if self._resident is None or after is None:
            return None
        use = process_use(self._resident, after, sampled)
        if (limits := evidence.limits) is None:
            return use
        return dataclasses.replace(
            use, free=limits.memory_free, limit=limits.memory_limit, limit_kind=limits.memory_kind
        )


def _attempt(what: str, action: Callable[[], T]) -> T | None:
    with shield(what):
        return action()
    return None
