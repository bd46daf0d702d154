"""What `%config NbMem` can change."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from nbmem.units import MIB


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class Settings:
    display: Literal["auto", "static", "text"] = _option(
        "auto", "auto: a widget where one can run; static: HTML and a chart; text: plain text."
    )
    ignore: tuple[str, ...] = _option((), "Rules that never report.")
    quiet_bytes: int = _option(MIB, "Under %memtrack on, a cell that moved less than this prints nothing.")
    waste_bytes: int = _option(
        32 * MIB, "The least wasted memory worth a finding. Rules raise it in step with the memory in use."
    )
    stall_seconds: float = _option(
        10.0, "How long a batch may take before %%dlprobe shows the workers' stacks."
    )
    check_loaders: bool = _option(True, "Check each DataLoader before its workers start.")
    explain_errors: bool = _option(True, "Explain known errors under a failed cell.")
    report_dead_kernel: bool = _option(True, "On loading, report this notebook's kernel that died.")
    journal: bool = _option(True, "While tracking, keep the journal from which a dead kernel is reported.")
