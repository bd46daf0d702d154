"""Apple's MPS. torch cannot say whether it has started, so it counts from the first tensor seen on it."""

from __future__ import annotations

import sys
from dataclasses import replace

from nbmem.records.accelerators import Accelerator

_seen = False


def activate() -> None:
    global _seen
    _seen = True


def active() -> bool:
    return _seen and "torch.mps" in sys.modules


def usage() -> list[Accelerator]:
    if not active():
        return []
    module = sys.modules["torch.mps"]
    allocated, reserved = module.current_allocated_memory(), module.driver_allocated_memory()
    return [Accelerator("mps:0", allocated=allocated, reserved=reserved)]


def describe(use: Accelerator) -> Accelerator:
    if not use.device.endswith(":0"):
        return use
    recommended = getattr(sys.modules["torch.mps"], "recommended_max_memory", None) if active() else None
    total = recommended() if recommended else None
    free = None if total is None else max(0, total - (use.reserved or 0))
    return replace(use, name="Apple GPU", total=total, free=free, unified=True)


def empty_cache() -> None:
    sys.modules["torch.mps"].empty_cache()
