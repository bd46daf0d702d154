"""A tracked cell is still a cell."""

import re

import pytest

pytestmark = pytest.mark.frontend

both = pytest.mark.parametrize("magic", ["%%memtrack", "%%dlprobe"])


@pytest.fixture
def k(warm_kernel):
    warm_kernel.run("%config NbMem.display = 'text'")
    return warm_kernel


def plain(text):
    return re.sub(r"\x1b\[[\d;]*m", "", text)


@both
def test_last_value_semicolon_and_await(k, magic):
    assert k.run(f"{magic}\n6 * 7").value == "42"
    assert k.value("_") == 42
    assert k.run(f"{magic}\n6 * 7;").value is None
    assert k.run(f"{magic}\nimport asyncio\nawait asyncio.sleep(0, 5)").value == "5"
    assert k.run(f"\n\n{magic}  # why\n    text = 'a'\n    text * 2").value == "'aa'"


@both
def test_a_failed_cell_keeps_its_traceback_and_gets_a_report(k, magic):
    result = k.attempt(f"{magic}\nkept = torch.ones(2**20)\n1 / 0")

    assert result.error.startswith("ZeroDivisionError")
    assert re.search(r"-> 3 1 ?/ ?0", plain(result.traceback))
    assert "nbmem" not in result.traceback
    assert sum(message["msg_type"] == "error" for message in result.messages) == 1
    assert k.value("__import__('sys').last_type.__name__") == "ZeroDivisionError"
    report = k.report()
    assert (report["status"], report["tensors"][0]["holder"]) == ("error", "kept")


@both
@pytest.mark.parametrize("wait", ["time.sleep(0.05)", "await asyncio.sleep(0.05)"])
def test_an_interrupted_cell_gets_a_report(k, magic, wait):
    cell = f"{magic}\nimport asyncio, time\nprint('go', flush=True)\nwhile True:\n    {wait}"

    assert k.attempt(cell, interrupt_on="go").status == "error"
    assert k.report()["status"] == "interrupted"


# In Python 3.11 the jump that ends this loop has no line, and a signal is handled there.
LOOP_OF_NBMEMS = '''import nbmem
exec(compile("""import _thread, collections
def spin():
    found = collections.defaultdict(_thread.interrupt_main)
    for key in range(9):
        if found[key] is None:
            if key >= 0:
                last = key""", nbmem.__file__, "exec"))'''


@pytest.mark.parametrize("raised", ["", "ValueError('why') from error"])
@pytest.mark.parametrize("mode", ["Context", "Plain"])
def test_an_interrupt_is_shown_wherever_in_nbmem_it_lands(k, mode, raised):
    k.run(f"%xmode {mode}\n{LOOP_OF_NBMEMS}")
    result = k.attempt(f"try:\n    spin()\nexcept KeyboardInterrupt as error:\n    raise {raised}")
    k.run("%xmode Context")

    assert result.error.startswith("ValueError" if raised else "KeyboardInterrupt")
    assert "spin()" in plain(result.traceback)
    assert result.stdout + result.stderr == ""


INTERRUPTS_THE_COMPILER = """import signal, sys
sys.setprofile(lambda frame, event, called: called is compile and signal.raise_signal(signal.SIGINT))
pass"""


@pytest.mark.parametrize("header", ["%%memtrack\n", "%%dlprobe\n", ""])
@pytest.mark.parametrize(
    ("rest", "status"),
    [("return", "error"), (INTERRUPTS_THE_COMPILER, "interrupted")],
    ids=["bad", "stopped"],
)
def test_a_cell_that_ends_between_two_statements_is_not_ok(k, header, rest, status):
    k.run("%memtrack on")

    assert k.attempt(f"{header}kept = torch.ones(2**20)\n{rest}").status == "error"
    report = k.report()
    assert (report["status"], report["tensors"][0]["holder"], report["findings"]) == (status, "kept", [])


def test_a_cell_that_cannot_be_parsed_is_not_explained(k):
    k.run("%memtrack on")
    result = k.attempt("RuntimeError: received 0 items of ancdata")

    assert (result.error.startswith("SyntaxError"), result.shown, result.stderr) == (True, "", "")
    assert (k.report()["status"], k.findings()) == ("error", [])


@pytest.mark.parametrize("header", ["%%time\n%%memtrack", "%%memtrack\n%%time"])
def test_stacking_with_time(k, header):
    result = k.run(f"{header}\ntimed = torch.ones(2**20)\n3 + 4")

    assert (result.value, "Wall time" in result.stdout) == ("7", True)
    assert k.report()["tensors"][0]["holder"] == "timed"


def test_stacking_both_headers_gives_one_report(k):
    before = len(k.reports())
    loop = "list(torch.utils.data.DataLoader(range(8)))"
    k.run(f"%%memtrack\n%%dlprobe batch_size=4\nbig = torch.ones(2**20)\n{loop};")

    (report,) = k.reports()[before:]
    assert (report["loaders"][0]["batches"], report["tensors"][0]["line"]) == (2, 3)


def test_capture_takes_the_report_too(k):
    result = k.run("%%capture\n%%memtrack\ncaught = torch.ones(2**20)")

    assert result.displays == []
    assert k.report()["tensors"][0]["holder"] == "caught"


def test_a_syntax_error_leaves_nothing_running(k):
    before = len(k.reports())

    assert k.attempt("%%memtrack\n1 +").error.startswith("SyntaxError")
    assert k.run("2").displays == []
    assert len(k.reports()) == before


@pytest.mark.parametrize(
    ("header", "said"),
    [
        ("%%dlprobe num_wokers=2", "Did you mean num_workers?"),
        ("%%dlprobe num_workers=2,4", "%dlprobe LOADER"),
        ("%%memtrack num_workers=2", "%%dlprobe"),
    ],
)
def test_a_wrong_option_stops_the_cell_before_it_runs(k, header, said):
    result = k.attempt(f"{header}\nprint('body')")

    assert (result.status, result.stdout) == ("error", "")
    assert said in result.error


def test_the_statement_form(k):
    assert k.run("%memtrack torch.ones(2**20).sum().item()").value == "1048576.0"
    assert k.report()["devices"]["cpu"]["peak"] >= 2**22
    assert k.run("%memtrack await __import__('asyncio').sleep(0, 5)").value == "5"
    assert k.run("%memtrack 5;").value is None

    k.run("size = 2**20\n%memtrack for _ in range(2): inner = torch.ones(size)\ntotal = %memtrack 1 + 1")
    assert k.value("total") == 2
    assert k.reports()[-2]["tensors"][0]["holder"] == "inner"
    assert k.attempt("pass\n%memtrack 1 / 0").error.startswith("ZeroDivisionError")
    assert "Did you mean off?" in k.attempt("%memtrack of").error


def test_a_direct_call_of_the_cell_magic(k):
    assert (
        k.run("get_ipython().run_cell_magic('memtrack', '', 'direct = torch.ones(2**20)\\n9')").value == "9"
    )
    assert k.report()["tensors"][0]["holder"] == "direct"


def test_a_value_whose_type_python_has_not_set_up_yet_is_counted_past(k):
    """In Python 3.11, the type of a code object's positions has no members until one is asked for."""
    k.run("%%memtrack\nkept = [getattr((lambda: 0).__code__, 'co_positions', list)(), torch.ones(2**20)]")

    assert [(row["holder"], row["bytes"]) for row in k.report()["tensors"]] == [("kept[1]", 2**22)]


@pytest.mark.parametrize(
    ("header", "body", "line"),
    [
        ("for n in range(4):", "torch.ones(n * 2**20)", 3),
        ("for n in range(len(torch.ones(2**22)) >> 20):", "torch.ones(n)", 2),
        ("for n in map(torch.ones, [1, 2, 2**22]):", "n = None", 2),
    ],
    ids=["the body", "the arguments of range", "a later round of the header"],
)
def test_a_peak_in_a_loop_has_its_line(k, header, body, line):
    k.run(f"%%memtrack\n{header}\n    {body}")

    assert k.report()["devices"]["cpu"]["peak_line"] == line
