"""Describes a failed cell's exception in numbers and strings."""

from __future__ import annotations

import dataclasses
import re

from nbmem.errors.frames import steps
from nbmem.errors.operands import failed_call
from nbmem.errors.transcript import chain, message_of, transcript
from nbmem.errors.workers import named_loaders, unguarded_line
from nbmem.faults import shield
from nbmem.records.failure import FailureEvidence
from nbmem.records.finding import LoaderError
from nbmem.scope import Scope

# These only decide what is worth gathering. Whether an error is known is for the rules to say.
_ABOUT_TENSORS = re.compile(
    r"dtype|(?:scalar|input|output|same|the) type|target|view size|per channel|range in self|valid range"
    r"|class values|not implemented for|LongTensor|device-side|MPS Tensor",
    re.IGNORECASE,
)
_ABOUT_MEMORY = re.compile(
    r"out.of.(?:\w+.)?memory|(?:n't allocate|cannot allocate|not enough|insufficient) memory"
    r"|alloc_failed|bad_alloc|buffer size|allocation on device",
    re.IGNORECASE,
)
_LOST_WORKER = re.compile(r"exited unexpectedly|broken pipe|connection reset|ran out of input", re.IGNORECASE)

_HOLDERS = 5
_SEARCH_SECONDS = 1.0


def inspect_failure(error: BaseException, scope: Scope) -> FailureEvidence:
    kind, frames = type(error).__name__, steps(error)
    users = [step for step in frames if step.is_users(scope)]
    failure = FailureEvidence(
        kind, place=users[-1].place(scope) if users else None, source=users[-1].source() if users else None
    )
    if not isinstance(error, Exception) or _is_ours(error):
        return failure  # an interrupt is no fault, and nbmem's own errors explain themselves
    failure = dataclasses.replace(failure, message=message_of(error), text=transcript(error))
    if isinstance(error, OSError):
        failure = dataclasses.replace(failure, errno=error.errno, winerror=getattr(error, "winerror", None))

    if any(isinstance(each, MemoryError) or _ABOUT_MEMORY.search(message_of(each)) for each in chain(error)):
        with shield("the search for what holds memory"):
            failure = _with_holders(failure, scope)
    elif _LOST_WORKER.search(failure.message):
        with shield("reading the script that started the workers"):
            failure = dataclasses.replace(failure, unguarded=unguarded_line(frames, scope))
    elif users and _ABOUT_TENSORS.search(failure.message) and not failure.in_worker:
        with shield("reading the failed call's tensors"):
            call = failed_call(users, frames[frames.index(users[-1]) + 1 :])
            loaders = named_loaders(users) if call.operands else ()
            failure = dataclasses.replace(failure, loaders=loaders, **call._asdict())
    return failure


def _is_ours(error: BaseException) -> bool:
    return isinstance(error, LoaderError) or type(error).__name__ == "MemoryGuardError"


def _with_holders(failure: FailureEvidence, scope: Scope) -> FailureEvidence:
    from nbmem.tensors.free import reclaimable
    from nbmem.tensors.who import largest

    holders = largest(scope, 4 * _HOLDERS, _SEARCH_SECONDS)  # spare ones, as they may be on other devices
    return dataclasses.replace(failure, holders=holders, reclaimable=reclaimable(scope))
