"""Runs a loader trial and makes its report."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping

from nbmem.loaders.launch.preflight import Preflight
from nbmem.loaders.trials.trial import run_trial
from nbmem.records.report import ReportData
from nbmem.report import Report
from nbmem.scope import Scope
from nbmem.tracker import history
from nbmem.tracker.desk import ReportDesk
from nbmem.tracker.front import Front


def trial_report(
    target: object,
    options: Mapping[str, object],
    front: Front,
    scope: Scope,
    label: str,
    name: str | None = None,
) -> tuple[Report, ReportDesk]:
    desk = ReportDesk(front.settings, scope.notebook, front.announce)
    started = time.time()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(front.end_progress)
        if not front.checks_loaders:
            preflight = Preflight(lambda: scope, desk)
            cleanup.callback(preflight.uninstall)
            preflight.install()
        result = run_trial(target, options, scope, desk, front.progress, name=name)
    report = ReportData(
        kind="trial",
        label=label,
        started=started,
        seconds=time.time() - started,
        loaders=result.loaders,
        trials=result.trials,
        recommended=result.recommended,
        findings=desk.findings,
        remarks=result.remarks,
    )
    return history.keep(report), desk
