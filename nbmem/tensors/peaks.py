"""Each device's peak, from the censuses, the ledger and the allocator, and how sure it is."""

from __future__ import annotations

import collections
from typing import NamedTuple, get_args

from nbmem.records.accelerators import Accelerator
from nbmem.records.tensors import DeviceUse
from nbmem.tensors.blocks import Role
from nbmem.tensors.census import Census
from nbmem.tensors.growth import Gauges
from nbmem.tensors.ledger import Ledger
from nbmem.tensors.recorder import Recorder

ROLES: tuple[Role, ...] = get_args(Role)
_THREADS = "other threads ran, and what they allocate is not seen"
_UNSEEN = "some tensors did not come from torch's allocator on this thread (numpy, a mapped file)"
_DRIFT = "the record of allocations does not match the tensors that are left"
_NO_EVENTS = "the device's allocator did not report a new peak"
Parts = collections.Counter[Role]


class _Peak(NamedTuple):
    bytes: int
    doubt: str | None  # why it is only a lower bound
    parameters: int = 0  # of `bytes`, those that the ledger lacks


def device_uses(
    before: Census, after: Census, start: Gauges, end: Gauges, recorder: Recorder | None
) -> tuple[dict[str, DeviceUse], list[str]]:
    """Also a remark for each reason why a recorded peak is not exact."""
    old, new = _roles(before), _roles(after)
    uses, remarks = {}, []
    for device in dict.fromkeys(["cpu", *sorted({*old, *new, *end.accelerators})]):
        first, last = old[device].total(), new[device].total()
        ledger = recorder.ledgers.get(device) if recorder else None
        if device == "cpu":
            found = _host_peak(ledger, last, recorder)
        else:
            found = _device_peak(
                ledger, start.accelerators.get(device), end.accelerators.get(device), recorder
            )
        peak = max(found.bytes, first, last)
        parts, line, moment = old[device] if first >= last else new[device], None, None
        if recorder and ledger and ledger.peak + found.parameters >= 0.99 * peak:
            parts, line = ledger.parts(), ledger.peak_line
            parts["parameters"] += found.parameters
            moment = None if ledger.peak_time is None else recorder.seconds(ledger.peak_time)
        exact = found.doubt is None
        uses[device] = DeviceUse(first, last, peak, exact, line, _fitted(parts, peak, new[device]), moment)
        if recorder and not exact:
            remarks.append(f"The peak on {device} is a lower bound: {found.doubt}.")
    return uses, remarks


def _roles(census: Census) -> dict[str, Parts]:
    sums: dict[str, Parts] = collections.defaultdict(collections.Counter)
    for (device, role), size in census.sums.items():
        sums[device][role] += size
    return sums


def _host_peak(ledger: Ledger | None, after: int, recorder: Recorder | None) -> _Peak:
    if ledger is None or recorder is None:
        return _Peak(0, "")
    # Scratch blocks that native code keeps are in the ledger, and in no census.
    excess, tolerance = ledger.level - after, 64 * 1024 + ledger.peak // 1000
    doubt = recorder.gap or (_THREADS if recorder.other_threads else None)
    if excess < -tolerance:
        unseen = min(-excess, ledger.unseen_parameters) if _peaked_in_training(ledger, recorder) else 0
        return _Peak(ledger.peak + unseen, doubt or _UNSEEN, unseen)
    if excess > tolerance and (doubt or ledger.thinned):
        # Frees were missed, perhaps before the peak.
        return _Peak(ledger.peak - excess, doubt or _DRIFT)
    return _Peak(ledger.peak, doubt)


def _peaked_in_training(ledger: Ledger, recorder: Recorder) -> bool:
    """Then the weights were there, though a mapped file or a loader's threads brought them unseen."""
    if recorder.first_step is None or ledger.peak_time is None:
        return False
    parts = ledger.parts()
    return ledger.peak_time >= recorder.first_step or parts["gradients"] + parts["activations"] > 0


def _device_peak(
    ledger: Ledger | None, start: Accelerator | None, end: Accelerator | None, recorder: Recorder | None
) -> _Peak:
    was, now = (use.lifetime_peak or 0 if use else 0 for use in (start, end))
    seen = max(ledger.peak if ledger else 0, *(use.allocated or 0 if use else 0 for use in (start, end)))
    if now > was:
        return _Peak(max(now, seen), None)
    if now < was:  # the user reset it meanwhile, so it covers the rest of the time
        seen = max(seen, now)
    if ledger is None or recorder is None or ledger.thinned or end is None or ledger.level != end.allocated:
        return _Peak(seen, _NO_EVENTS)
    return _Peak(seen, recorder.gap or (_THREADS if recorder.other_threads else None))


def _fitted(known: Parts, peak: int, after: Parts) -> dict[str, int]:
    """Parts that add up to `peak`. What they lack is first taken to be what outlived it."""
    parts = {role: known[role] for role in ROLES}
    for role in ROLES:
        parts[role] += max(0, min(peak - sum(parts.values()), after[role] - parts[role]))
    parts["other"] += max(0, peak - sum(parts.values()))
    for role in reversed(ROLES):
        parts[role] -= min(parts[role], sum(parts.values()) - peak)
    return {str(role): size for role, size in parts.items()}
