"""What an exception adds to a report."""

from __future__ import annotations

import dataclasses
import os
import sys

from nbmem.faults import shield, tolerate
from nbmem.introspect.files import is_users
from nbmem.introspect.frames import traceback_entries
from nbmem.records.evidence.evidence import Evidence
from nbmem.records.public.finding import LoaderError
from nbmem.records.public.host import Limits
from nbmem.records.public.report import Failure, ReportData, Status
from nbmem.scope import Scope
from nbmem.torch_private.names import GET_DATA
from nbmem.tracker.findings import ReportFindings

_LONGEST_MESSAGE = 4000


def status_of(error: BaseException | None) -> Status:
    if error is None:
        return "ok"
    # An interrupt reaches a cell that awaits as asyncio's CancelledError.
    stopped = isinstance(error, KeyboardInterrupt) or type(error).__name__ == "CancelledError"
    return "interrupted" if stopped else "error"


def with_ending(report: ReportData, error: BaseException | None, scope: Scope) -> ReportData:
    """Its status and, after an error, what that was and where."""
    report = dataclasses.replace(report, status=status_of(error))
    if error is None or report.status != "error":
        return report
    message, source = "", None
    with tolerate(Exception):  # its `__str__` is the user's code
        message = str(error)[:_LONGEST_MESSAGE]
    places = [(entry.tb_frame.f_code.co_filename, entry.tb_lineno) for entry in traceback_entries(error)]
    if isinstance(error, SyntaxError) and type(error.filename) is str and type(error.lineno) is int:
        places.append((error.filename, error.lineno))
    with shield("finding the failed line"):
        for file, line in reversed(places):
            if name := scope.cell_of(file) or (
                file.endswith(".py") and is_users(file) and os.path.basename(file)
            ):
                source = f"{name}:{line}"
                break
    own = next((line for file, line in reversed(places) if scope.owns(file)), None)
    return dataclasses.replace(
        report, failure=Failure(type(error).__name__, message, own), failure_source=source
    )


def with_failure(
    evidence: Evidence, error: BaseException | None, scope: Scope, sink: ReportFindings
) -> Evidence:
    if isinstance(error, LoaderError):
        sink.record(error.findings, shown=True)
    elif (
        error is not None
        and sink.settings.explain_errors
        and (isinstance(error, Exception) or _was_loading(error))
    ):
        with shield("reading the error"):
            from nbmem.failures.evidence import inspect_failure
            from nbmem.rules.engine import wanted_for

            evidence = dataclasses.replace(evidence, failure=inspect_failure(error, scope, wanted_for))
        if not evidence.loaders and "torch" in sys.modules and isinstance(error, Exception):
            with shield("asking the workers"):
                from nbmem.loaders.probe.after_failure import after_failure

                evidence = dataclasses.replace(evidence, loaders=after_failure(error, scope))
    if error is not None and sink.settings.explain_errors and "torch" in sys.modules:
        with shield("reading the loop that ended"):
            from nbmem.failures.overruns import overrun

            evidence = dataclasses.replace(evidence, overrun=overrun(error, scope))
    return evidence


def _was_loading(error: BaseException) -> bool:
    """Whether it is an interrupt of the wait for a worker. Any other must end its cell at once."""
    entries = traceback_entries(error) if isinstance(error, KeyboardInterrupt) else []
    return any(entry.tb_frame.f_code.co_name == GET_DATA for entry in entries)


def with_machine(evidence: Evidence) -> Evidence:
    with shield("reading this machine's limits"):
        from nbmem.host.limits import limits, memory

        # The limits on files, cores and so on are slow to read, and matter only to an error or to loaders.
        whole = evidence.failure is not None or evidence.loaders or evidence.launches
        evidence = dataclasses.replace(evidence, limits=limits() if whole else Limits(*memory()))
    with shield("reading the accelerators"):
        from nbmem.devices.registry import read

        evidence = dataclasses.replace(evidence, accelerators=read())
    return evidence
