"""`nbmem run`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

from nbmem.api.files import write
from nbmem.cli.execution import Outcome, execute
from nbmem.cli.notebook_file import read_notebook
from nbmem.cli.status import CommandError, Exit
from nbmem.records.finding import SEVERITIES
from nbmem.render.text import sheet_text, summary_sheet
from nbmem.report import Report
from nbmem.units import counted, size


def main(options: argparse.Namespace) -> Exit:
    notebook = read_notebook(options.notebook)
    outputs = [(path, page) for path, page in ((options.html, True), (options.json, False)) if path]
    if len({path.resolve() for path in (options.notebook, *dict(outputs))}) <= len(outputs):
        raise CommandError("the notebook, --html and --json must be different files.")
    for path, _ in outputs:
        require_writable(path)
    kernel = options.kernel or notebook.metadata.kernel
    outcome = execute(notebook, options.notebook.absolute().parent, kernel, options.start_method)
    summarise(outcome)
    for path, page in outputs:
        write(outcome.reports, path, page=page, title=options.notebook.name)
        print(f"Wrote {path}")
    breaches = list(_breaches(outcome.reports, options))
    for breach in breaches:
        print(breach)
    return Exit.NOTEBOOK_FAILED if outcome.failure else Exit.GATE if breaches else Exit.OK


def require_writable(path: Path) -> None:
    """Better said before a long run than after it."""
    folder = path.absolute().parent
    if path.is_dir():
        raise CommandError(f"{path} is a folder; give a file name.")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise CommandError(f"cannot write {path}: {folder} is missing or read-only.")


def summarise(outcome: Outcome) -> None:
    print(f"\n{sheet_text(summary_sheet(outcome.reports))}\n")
    for report in outcome.reports:
        for finding in report.findings:
            print(f"{report.label}  {finding}\n")
    if outcome.failure:
        print(outcome.failure)


def _breaches(reports: list[Report], options: argparse.Namespace) -> Iterator[str]:
    if options.max_peak is not None:
        peaks = [
            (use.peak, device, report.label) for report in reports for device, use in report.devices.items()
        ]
        peak, device, label = max(peaks, key=lambda entry: entry[0], default=(0, "", ""))
        if peak > options.max_peak:
            yield f"--max-peak {size(options.max_peak)}: tensors on {device} reached {size(peak)} in {label}."
    if options.fail_on is not None:
        grave = SEVERITIES[: SEVERITIES.index(options.fail_on) + 1]
        rules = [
            finding.rule for report in reports for finding in report.findings if finding.severity in grave
        ]
        if rules:
            names = ", ".join(dict.fromkeys(rules))
            yield f"--fail-on {options.fail_on}: {counted(len(rules), 'finding')} ({names})."
