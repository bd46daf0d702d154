"""The `nbmem` command, as a process."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

import nbmem

ROOT = Path(__file__).parents[2]


@pytest.fixture
def command(tmp_path):
    def run(*arguments, stdin=""):
        env = {**os.environ, "IPYTHONDIR": str(tmp_path / ".ipython"), "PYTHONIOENCODING": "utf-8"}
        argv = [sys.executable, "-m", "nbmem", *map(str, arguments)]
        return subprocess.run(argv, cwd=tmp_path, env=env, input=stdin, capture_output=True, encoding="utf-8")

    return run


@pytest.fixture
def notebook(tmp_path):
    def write(*cells):
        path = tmp_path / "work.ipynb"
        nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells]), path)
        return path

    return write


def test_run_reports_each_cell_and_applies_its_gates(command, notebook, tmp_path):
    path = notebook("import torch", "torch.ones(2**26).sum()", "", "tip = torch.ones(2**24)[:1]")
    original = path.read_bytes()

    done = command(
        "run",
        path,
        "--json",
        "out.json",
        "--html",
        "out.html",
        "--max-peak",
        "200MiB",
        "--fail-on",
        "warning",
    )

    assert done.returncode == 1, done.stderr
    assert "reached 256 MiB in In [2]" in done.stdout
    assert "--fail-on warning: 1 finding (view-pins-storage)" in done.stdout
    assert "[3/3]" in done.stderr
    assert [report.label for report in nbmem.load(tmp_path / "out.json")] == ["In [1]", "In [2]", "In [3]"]
    assert "view-pins-storage" in (tmp_path / "out.html").read_text(encoding="utf-8")
    assert path.read_bytes() == original


def test_run_passes_a_healthy_notebook_under_another_start_method(command, notebook):
    path = notebook("import multiprocessing as mp", "assert mp.get_start_method() == 'spawn'")

    done = command("run", path, "--start-method", "spawn", "--fail-on", "note", "--max-peak", "1MiB")

    assert done.returncode == 0, done.stdout + done.stderr


def test_run_stops_at_a_failed_cell(command, notebook, tmp_path):
    done = command("run", notebook("1 / 0", "open('after', 'w')"))

    assert (done.returncode, (tmp_path / "after").exists()) == (3, False)
    assert "In [1] failed: ZeroDivisionError" in done.stdout


def test_run_says_where_the_kernel_died(command, notebook, tmp_path):
    done = command(
        "run", notebook("import os, time", "time.sleep(1)\nos.kill(os.getpid(), 9)"), "--json", "out.json"
    )

    assert done.returncode == 3
    assert "The kernel died in In [2]" in done.stdout
    last = nbmem.load(tmp_path / "out.json")[-1]
    assert (last.status, last.label, last.findings[0].rule) == ("died", "In [2]", "kernel-died")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["run", "absent.ipynb"], "absent.ipynb"),
        (["run", "torn.ipynb"], "not valid JSON"),
        (["run", "list.ipynb"], "not a notebook"),
        (["run", "odd.ipynb"], "cell 1 has the type 'Code'"),
        (["run", "work.ipynb", "--kernel", "nowhere"], "no kernel 'nowhere'"),
        (["run", "work.ipynb", "--json", "work.ipynb"], "different files"),
        (["run", "work.ipynb", "--html", "absent/page.html"], "cannot write"),
        (["explain", "absent.log"], "absent.log"),
    ],
)
def test_bad_input_gets_one_line(command, notebook, tmp_path, arguments, said):
    notebook("pass")
    (tmp_path / "torn.ipynb").write_text('{"cells": [')
    (tmp_path / "list.ipynb").write_text("[1]")
    (tmp_path / "odd.ipynb").write_text('{"nbformat": 4, "cells": [{"cell_type": "Code", "outputs": []}]}')

    done = command(*arguments)

    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert said in done.stderr


def test_explain_reads_standard_input_a_file_and_a_rule(command, tmp_path):
    error = "RuntimeError: received 0 items of ancdata"
    (tmp_path / "log.txt").write_text(error, encoding="utf-16")

    assert json.loads(command("explain", "--json", stdin=error).stdout)[0]["rule"] == "too-many-open-files"
    assert "too-many-open-files" in command("explain", "log.txt").stdout
    assert "no_grad" in command("explain", "retained-graph").stdout


def test_doctor(command):
    done = command("doctor")

    assert (done.returncode, "start method" in done.stdout.lower()) == (0, True)


LOADED = "'nbmem' in get_ipython().extension_manager.loaded"


def test_autoload_touches_only_its_own_file(command, start_kernel, tmp_path):
    theirs = tmp_path / ".ipython/profile_default/startup/10-mine.py"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("mine = 1")

    assert command("autoload", "on").returncode == 0
    assert start_kernel().value(f"[{LOADED}, mine]") == [True, 1]
    assert command("autoload", "off").returncode == 0
    assert list(theirs.parent.glob("*.py")) == [theirs]
    assert start_kernel().value(LOADED) is False


@pytest.mark.parametrize(
    ("sample", "effect"),
    [("user", "get_ipython()._nbmem.tracking"), ("jupyterhub", "get_ipython()._nbmem.notebook.guarded")],
)
def test_the_sample_configuration(sample, effect, start_kernel, tmp_path):
    profile = tmp_path / ".ipython/profile_default"
    profile.mkdir(parents=True)
    shutil.copy(ROOT / "jupyter-config" / sample / "ipython_config.py", profile)
    k = start_kernel()

    first = k.run("6 * 7")
    assert (first.value, first.displays, first.stderr) == ("42", [], "")
    assert k.value(f"[{LOADED}, {effect}]") == [True, True]
