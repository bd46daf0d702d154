from __future__ import annotations

import os
import platform
import sys
from importlib.metadata import version

from benchmarks import accuracy, cuda, fitting, inside, loaders, overhead, scale

BENCHMARKS = {
    function.__name__: function
    for function in (
        overhead.load,
        overhead.wait,
        overhead.fixed,
        overhead.real,
        overhead.tiny,
        overhead.short,
        overhead.long,
        overhead.peers,
        accuracy.peak,
        accuracy.gap,
        fitting.memfit,
        fitting.auto,
        inside.modules,
        inside.tracker,
        loaders.decoding,
        loaders.probe,
        loaders.forecast,
        loaders.advice,
        scale.steps,
        scale.cells,
        scale.census,
        scale.output,
    )
}

# These need the CUDA build of torch.
ON_CUDA = {
    f"cuda-{function.__name__}": function
    for function in (
        cuda.resnet,
        cuda.epochs,
        cuda.keeping,
        cuda.size,
        cuda.late,
        inside.resnet_modules,
        fitting.memfit,
        fitting.auto,
    )
}


def main(names: list[str]) -> int:
    known = BENCHMARKS | ON_CUDA
    names = list(ON_CUDA) if names == ["cuda"] else names
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"No benchmark {unknown[0]}. There are: {', '.join(known)}.")
    print(
        f"{platform.system()}, {os.cpu_count()} cores, Python {platform.python_version()}, "
        f"torch {version('torch')}\n"
    )
    print("| What | Median (range) | Budget |\n|---|---|---|")
    missed = 0
    for name in names or BENCHMARKS:
        for figure in known[name]():
            print(figure, flush=True)
            missed += figure.missed
    return int(missed > 0)


sys.exit(main(sys.argv[1:]))
