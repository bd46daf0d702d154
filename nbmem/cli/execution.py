"""Executes a notebook in a real kernel and collects its reports."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import NoSuchKernel
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError
from nbformat.v4 import new_notebook

from nbmem.cli.status import CommandError
from nbmem.records.codec import decode
from nbmem.records.report import ReportData
from nbmem.report import Report


@dataclass
class Outcome:
    reports: list[Report] = field(default_factory=list)
    failure: str | None = None  # why the run stopped early


def execute(notebook: Any, folder: Path, kernel: str, start_method: str | None = None) -> Outcome:
    """Like Run All, it stops at the first error, unless that cell is tagged `raises-exception`."""
    outcome = Outcome()
    with tempfile.TemporaryDirectory(prefix="nbmem-", ignore_cleanup_errors=True) as scratch:
        launcher = _Launcher(Path(scratch), folder, kernel, start_method)
        cells = [(index, cell) for index, cell in enumerate(notebook.cells) if cell.source.strip()]
        died = None
        with launcher.client(notebook) as client:
            for count, (index, cell) in enumerate(cells, 1):
                print(
                    f"[{count}/{len(cells)}] {cell.source.strip().splitlines()[0][:70]}",
                    file=sys.stderr,
                    flush=True,
                )
                try:
                    client.execute_cell(cell, index)
                except CellExecutionError as error:
                    outcome.failure = (
                        f"In [{count}] failed: {error.ename}: {error.evalue.partition(chr(10))[0]}"
                    )
                except DeadKernelError:
                    outcome.failure = f"The kernel died in In [{count}]."
                    died = ReportData("death", f"In [{count}]", cell.source, status="died")
                if outcome.failure:
                    break
        if died is not None:
            # A new kernel reads the journal of the dead one, as after a restart in Jupyter.
            with launcher.client(new_notebook()):
                pass
        outcome.reports = launcher.reports()
        if died is not None and not any(report.kind == "death" for report in outcome.reports):
            outcome.reports.append(Report._of(died))
    return outcome


@dataclass
class _Launcher:
    scratch: Path
    folder: Path
    kernel: str
    start_method: str | None

    @contextlib.contextmanager
    def client(self, notebook: Any) -> Iterator[NotebookClient]:
        # nbclient logs each failure that it also raises.
        quiet = logging.Logger("nbmem.run", logging.CRITICAL)
        client = NotebookClient(
            notebook, km=self._manager(), log=quiet, store_widget_state=False, startup_timeout=180
        )
        # Its own state folder keeps this run's journal apart from the same notebook open in Jupyter.
        env = {
            **os.environ,
            "NBMEM_HOME": str(self.scratch),
            "JPY_SESSION_NAME": str(self.scratch / "run.ipynb"),
        }
        with contextlib.ExitStack() as stack:
            log = stack.enter_context((self.scratch / "kernel.log").open("wb"))
            try:
                stack.enter_context(
                    client.setup_kernel(
                        cwd=str(self.folder), env=env, stdout=log, stderr=log, cleanup_kc=True
                    )
                )
            except (RuntimeError, OSError) as error:
                said = (self.scratch / "kernel.log").read_text(errors="replace").strip().splitlines()
                raise CommandError(
                    f"the kernel {self.kernel!r} did not start: {said[-1] if said else error}"
                ) from None
            self._attach(client)
            yield client

    def _manager(self) -> AsyncKernelManager:
        manager = AsyncKernelManager(kernel_name=self.kernel)
        try:
            spec = manager.kernel_spec
        except NoSuchKernel:
            known = ", ".join(sorted(manager.kernel_spec_manager.find_kernel_specs()))
            raise CommandError(
                f"there is no kernel {self.kernel!r} here. Choose one with --kernel: {known}."
            ) from None
        if self.kernel == "python3" and spec is not None:
            # Every environment has a kernel of that name; the one meant is the one that has nbmem.
            spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return manager

    def _attach(self, client: Any) -> None:
        spool = str(self.scratch / "reports.jsonl")
        attach = "__import__('nbmem.ipython.batch').ipython.batch.attach"
        code = f"{attach}(get_ipython(), {spool!r}, {self.start_method!r})"
        reply = client.wait_for_reply(client.kc.execute(code, silent=True))["content"]
        if reply["status"] != "ok":
            raise CommandError(
                f"the kernel {self.kernel!r} cannot load nbmem ({reply['ename']}: {reply['evalue']})."
            )

    def reports(self) -> list[Report]:
        spool = self.scratch / "reports.jsonl"
        # A kernel that died while writing leaves a last line with no end.
        lines = spool.read_text(encoding="utf-8").split("\n")[:-1] if spool.exists() else []
        return [Report._of(decode(ReportData, json.loads(line), "report")) for line in lines]
