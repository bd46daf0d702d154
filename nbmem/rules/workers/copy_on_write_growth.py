"""Each forked worker ends up with its own copy of a large list, dict or column of Python objects.

Forked workers share the kernel's memory until they write to it, and merely reading a Python object
writes its reference count. So memory climbs through each epoch while every process's resident size stays
flat. One numpy array or tensor has a single count, and stays shared. `gc.freeze()` does not help.

A full garbage collection in a worker copies the interpreter's own pages too. They are counted with the
dataset's, so this can fire when little of a large dataset has been read.

Example::

    %%dlprobe
    from torch.utils.data import DataLoader

    texts = [f"{row:0900d}" for row in range(100_000)]
    for batch in DataLoader(texts, batch_size=1000, shuffle=True, num_workers=2, collate_fn=len):
        pass

Use instead::

    %%dlprobe
    import numpy as np
    from torch.utils.data import DataLoader

    texts = np.array([f"{row:0900d}" for row in range(100_000)], dtype="S")
    for batch in DataLoader(texts, batch_size=1000, shuffle=True, num_workers=2, collate_fn=len):
        pass
"""

from __future__ import annotations

from collections.abc import Iterator

from nbmem.records.evidence import Evidence
from nbmem.records.finding import Finding
from nbmem.records.watch import LoaderEvidence
from nbmem.rules.rule import Rule
from nbmem.units import counted, size

RULE = Rule("copy-on-write-growth", "warning", needs=("fork", "linux"))


@RULE.check
def check(evidence: Evidence) -> Iterator[Finding]:
    least, limits = evidence.settings.waste_bytes, evidence.limits
    for loader in evidence.loaders:
        if not loader.bulks:
            continue
        bulk, whole = loader.bulks[0], sum(each.bytes for each in loader.bulks)
        # The interpreter's own pages are copied too, and are not the dataset's doing.
        each = min(_copied(loader), whole * 3 // 2)
        workers = loader.num_workers * (limits.local_ranks if limits else 1)
        ahead = (whole - each) * workers if loader.batches_left else 0
        overflows = limits is not None and each >= least and ahead > limits.memory_free
        if not overflows and (each < least or each * workers < 2 * least):
            continue
        path = loader.path(bulk.path)
        outlook = (
            f" At {size(whole)} each they will not fit in the {size(limits.memory_free)} that is free."
            if overflows and limits
            else ""
        )
        yield RULE.finding(
            path,
            f"`{path}` holds {bulk.items:,} Python objects, and reading them has copied {size(each)} into "
            f"each worker: {size(each * workers)} for {counted(workers, 'worker')}.{outlook}",
            'Hold them in one array or tensor with no Python objects in it: `np.array(strings, dtype="S")` '
            "for ASCII text, else one buffer of bytes with an array of offsets.",
            predicted=overflows,
            magnitude=each * workers,
        )


def _copied(loader: LoaderEvidence) -> int:
    return max((reading.copied or 0 for worker in loader.workers for reading in worker.readings), default=0)
