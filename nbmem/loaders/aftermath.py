"""What can still be learned about a loader when a cell has failed with no probe on."""

from __future__ import annotations

import dataclasses
import traceback

from nbmem.host import limits, process
from nbmem.loaders.contents.failures import Fetch, bare_failure
from nbmem.loaders.contents.reach import reach
from nbmem.loaders.watching import holders, inheritance, iterators
from nbmem.loaders.watching.crew import exits_of
from nbmem.loaders.watching.guard import is_death_notice
from nbmem.loaders.watching.tally import Tally
from nbmem.records.watch import Level, LoaderEvidence
from nbmem.scope import Scope


def after_failure(error: BaseException, scope: Scope) -> tuple[LoaderEvidence, ...]:
    """Evidence on the loader that `error` came out of, if one did."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    asked = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "_next_data")
    iterator = next(filter(iterators.is_iterator, asked), None)
    if iterator is None or not isinstance(error, Exception):
        return ()
    # Called first, since another worker's death would raise in the middle of this.
    died = is_death_notice(error)
    if died:
        iterators.silence(iterator)
    tally = Tally(iterators.described(iterator, holders.iterator_name(iterator, scope)))
    tally.note(ended_cell=True)
    if fetch := Fetch.of(error):
        tally.add_failure(0, fetch.failure(error))
    elif any(frame.f_code.co_name == "_try_get_data" for frame in frames) or died:
        found = exits_of(iterators.processes_of(iterator), clean_too=False)
        tally.exits = {each.pid: each for each in found}
        if found:
            tally.note(shrunk_maps=inheritance.shrunk_maps(reach(iterators.dataset_of(iterator))))
        elif not died:
            shm = limits.shm()
            tally.add_failure(0, bare_failure("receive", error))
            tally.levels.append(Level(0, process.open_files(), shm[1] if shm else None))
    if tally.settings.num_workers:
        tally.note(keeper=holders.keeper(scope, frames))
    return (dataclasses.replace(tally.evidence(scope), use=None),)
