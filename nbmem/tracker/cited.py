"""The code of each line that a report cites, so that an exported page can show it without the files."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Callable, Iterator

from nbmem.introspect.files import is_users
from nbmem.introspect.objects import file_of
from nbmem.records.public.report import PLACE, ReportData

_MOST, _LONGEST = 60, 200


def cited_lines(report: ReportData, cell_source: Callable[[int], str]) -> dict[str, str]:
    """By place, as `engine.py:52` or `In [3]:5`. A name that two files share is left out if they differ."""
    places = list(dict.fromkeys(found for text in _texts(report) for found in PLACE.findall(text)))[:_MOST]
    files = _files({name for name, cell, _ in places if not cell})
    cited = {}
    for name, cell, line in places:
        if cell:
            codes = set(cell_source(int(cell)).split("\n")[int(line) - 1 : int(line)])
        else:
            codes = {linecache.getline(path, int(line)) for path in files[name]} - {""}
        if len(codes) == 1 and (code := codes.pop().strip()):
            cited[f"{name}:{line}"] = code[:_LONGEST]
    return cited


def _texts(report: ReportData) -> Iterator[str]:
    yield report.failure_source or ""
    for finding in report.findings:
        yield from (finding.message, finding.fix)
    for use in report.devices.values():
        yield use.peak_source or ""
        yield from (row.source or "" for row in use.peak_tensors)


def _files(names: set[str]) -> dict[str, set[str]]:
    """The user's own files of these names: those that are imported, or whose lines Python has read."""
    files: dict[str, set[str]] = {name: set() for name in names}
    if names:
        endings = tuple(names)
        for path in [*map(file_of, list(sys.modules.values())), *list(linecache.cache)]:
            if type(path) is str and path.endswith(endings) and is_users(path):
                files.get(os.path.basename(path), set()).add(path)
    # A script that `%run` ran is in neither place.
    return {name: paths or {os.path.abspath(name)} for name, paths in files.items()}
