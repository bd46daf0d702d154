"""Run the example notebooks and save them with their static outputs."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parent.parent / "examples" / "notebooks"
# Tracebacks name the folder that a package is installed in, which means nothing to a reader.
INSTALLED = re.compile(rf"{re.escape(sys.prefix)}[\w/.]*/site-packages/|{re.escape(str(FOLDER.parents[1]))}/")


def executed(path: Path) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as scratch:
        NotebookClient(
            notebook,
            extra_arguments=["--NbMem.display=static"],
            record_timing=False,
            store_widget_state=False,
            coalesce_streams=True,
        ).execute(cwd=scratch, env={**os.environ, "NBMEM_HOME": scratch, "IPYTHONDIR": scratch})
    return notebook


if __name__ == "__main__":
    for source in sorted(FOLDER.glob("*.ipynb")):
        text = INSTALLED.sub("", nbformat.writes(executed(source)))
        source.write_text(text + "\n", encoding="utf-8", newline="\n")
        print(f"Saved {source.name}")
