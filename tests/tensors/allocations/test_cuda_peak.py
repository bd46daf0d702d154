"""The peak on CUDA, with its line and parts, against torch's own counters."""

import itertools

import pytest

from nbmem.units import MIB
from tests.support.cuda_cells import PRELUDE, true_peak, use_of

pytestmark = pytest.mark.cuda

# At the top of step(64), backward has made one of the two gradients. It holds the input and the ReLU's
# output, and the gradients of the ReLU's output and input.
STEP_PARTS = {"parameters": 32, "gradients": 16, "optimizer": 64, "activations": 128, "temporaries": 128}


@pytest.fixture
def k(warm_kernel):
    warm_kernel.run(PRELUDE + "build()\nstep(1)")
    yield warm_kernel
    warm_kernel.run("torch.cuda.memory._record_memory_history(None)")


def mib(parts, names):
    return {name: round(parts[name] / MIB) for name in names}


@pytest.mark.parametrize(
    ("body", "line"),
    [
        pytest.param("pass\nt = ones(256)\ndel t", 3, id="a temporary"),
        pytest.param("with torch.no_grad():\n    net(ones(64).view(-1, 2048))", 3, id="no_grad"),
        pytest.param("pass\nstep(64)\npass", 3, id="training"),
        pytest.param("for i in range(600):\n    step(64 if i == 590 else 1)", 3, id="late in fast steps"),
        pytest.param(
            "pass\non_thread(lambda: [step(64 if i == 790 else 1) for i in range(800)])", 3, id="thread"
        ),
        pytest.param("churn(0)", 2, id="blocks that the allocator does not split"),
        pytest.param(
            "for x in torch.utils.data.DataLoader(torch.ones(8, 2**18), 4, num_workers=1, pin_memory=True):\n"
            "    x.cuda(non_blocking=True).repeat(16, 1)",
            3,
            id="pinned batches",
        ),
    ],
)
def test_the_peak_is_torchs_to_the_byte_below_an_earlier_one(k, body, line):
    wanted = true_peak(k, body)
    lifetime = k.value("torch.cuda.max_memory_allocated()")

    use = use_of(k, f"%%memtrack\n{body}")

    assert (use["peak"], use["peak_exact"], use["peak_line"]) == (wanted, True, line), k.report()["remarks"]
    assert k.value("torch.cuda.max_memory_allocated()") == lifetime


@pytest.mark.parametrize("setting", ["expandable_segments:True", "max_split_size_mb:21"])
def test_the_allocators_settings_are_heeded(start_kernel, setting):
    k = start_kernel(env={"PYTORCH_CUDA_ALLOC_CONF": setting})
    k.run("%load_ext nbmem\nimport torch" + PRELUDE)
    wanted = true_peak(k, "churn(1)")

    use = use_of(k, "%%memtrack\nchurn(1)")

    assert (use["peak"], use["peak_exact"]) == (wanted, True)


def test_cuda_may_start_in_the_middle_of_a_call(kernel):
    kernel.run(PRELUDE + "def fit():\n    build()\n    for _ in range(3):\n        step(64)")

    use = use_of(kernel, "%%memtrack\npass\nfit()")

    assert (use["peak"], use["peak_line"]) == (kernel.value("torch.cuda.max_memory_allocated()"), 3)
    assert mib(use["peak_parts"], STEP_PARTS) == STEP_PARTS
    assert use["peak_parts"]["workspace"] >= kernel.value("torch.cuda.memory_allocated()") - use["after"] > 0
    assert use["peak_parts"]["other"] == 0
    assert {row["line"] for row in kernel.report()["tensors"]} == {3}
    assert not kernel.value("torch._C._cuda_isHistoryEnabled()")


def test_a_step_has_its_parts_each_row_its_line_and_the_timeline_the_peak(k):
    use = use_of(k, "%%memtrack\nstep(64)\na = ones(8)\nb = ones(8)")
    report = k.report()

    assert mib(use["peak_parts"], STEP_PARTS) == STEP_PARTS
    assert {row["holder"]: row["line"] for row in report["tensors"]}.items() >= {("a", 3), ("b", 4)}
    assert [max(s["values"]) for s in report["timeline"]["series"] if s["name"] == "cuda:0"] == [use["peak"]]


def test_the_timeline_shows_a_gradual_rise_as_one(k):
    k.run("%%memtrack\nlen([ones(2) for _ in range(600)])")

    (values,) = (s["values"] for s in k.report()["timeline"]["series"] if s["name"] == "cuda:0")
    rises = [later - earlier for earlier, later in itertools.pairwise(values)]
    assert max(values) - values[0] >= 1200 * MIB
    assert max(rises) <= 60 * MIB


def test_frozen_weights_that_are_gone_by_the_end_are_parameters(k):
    k.run("""
def fit():
    base, head = nn.Linear(4096, 4096, bias=False).cuda().requires_grad_(False), nn.Linear(4096, 1).cuda()
    sgd = torch.optim.SGD(head.parameters())
    head(base(ones(16).view(-1, 4096))).sum().backward()
    sgd.step()""")

    assert mib(use_of(k, "%%memtrack\nfit()")["peak_parts"], ["parameters"]) == {"parameters": 32 + 64}


def test_a_thread_that_allocates_all_the_time_loses_no_event(k):
    k.run("stop = threading.Event()\ndef busy():\n    while not stop.is_set():\n        ones(0.001)")
    body = "for i in range(100):\n    step(64 if i == 90 else 1)"
    wanted = true_peak(k, body)
    k.run("thread = threading.Thread(target=busy)\nthread.start()")
    try:
        use = use_of(k, f"%%memtrack\n{body}")
    finally:
        k.run("stop.set()\nthread.join()")

    assert (use["peak"], use["peak_exact"]) == (pytest.approx(wanted, abs=2048), True), k.report()["remarks"]


def test_a_burst_that_overflows_the_history_gives_no_false_peak(k):
    k.run("many = [torch.empty(8, device='cuda') for _ in range(40_000)]")
    level = k.value("torch.cuda.memory_allocated()")
    k.run("ones(512);")

    use = use_of(k, "%%memtrack\nones(64), many.clear()\nkept = ones(4)")

    assert use["peak"] <= level + 64 * MIB
    assert use["peak"] == level + 64 * MIB or not use["peak_exact"]
    assert [row["line"] for row in k.report()["tensors"] if row["holder"] == "kept"] in ([3], [None])


@pytest.mark.cards(2)
def test_each_card_has_its_own_peak(k):
    k.run("ones(512), ones(512, 'cuda:1');")
    levels = k.value("[torch.cuda.memory_allocated(card) for card in (0, 1)]")

    k.run("%%memtrack\nones(64)\nones(128, 'cuda:1');")

    uses = [k.report()["devices"][f"cuda:{card}"] for card in (0, 1)]
    assert [(use["peak"] - level, use["peak_line"]) for use, level in zip(uses, levels, strict=True)] == [
        (64 * MIB, 2),
        (128 * MIB, 3),
    ]


@pytest.mark.parametrize("header", ["%%memtrack", "pass"])
@pytest.mark.parametrize("module", ["cuda", "accelerator"])
def test_the_users_reset_loses_no_peak(k, header, module):
    k.run("torch.cuda.reset_peak_memory_stats()\n%memtrack on")
    level = k.value("torch.cuda.memory_allocated()")

    use = use_of(k, f"{header}\nones(512)\ntorch.{module}.reset_peak_memory_stats()\nones(64);")

    assert (use["peak"] - level, use["peak_exact"]) == (512 * MIB, True)
    assert k.value("torch.cuda.max_memory_allocated()") - level == 64 * MIB


HISTORY = """
def entries():
    taken = torch.cuda.memory._snapshot()
    made = [(e["size"], bool(e["frames"])) for e in taken["device_traces"][0] if e["action"] == "alloc"]
    return made, [note["name"] for note in taken["external_annotations"]]
def work():
    with torch.profiler.record_function("mine"):
        ones(64)
record = lambda *on: torch.cuda.memory._record_memory_history(*on, stacks="python")
"""


@pytest.mark.parametrize(
    ("setup", "body"),
    [
        pytest.param("record()", "work()", id="already on"),
        pytest.param("", "ones(32)\nrecord()\nwork()", id="switched on"),
        pytest.param("record()", "ones(32)\nrecord(None)\nwork()", id="switched off"),
        pytest.param("", "work()", id="never on"),
    ],
)
def test_the_users_memory_history_is_as_without_nbmem(k, setup, body):
    k.run(HISTORY)
    seen, wanted = [], true_peak(k, "work()")
    for header in ("", "%%memtrack\n"):
        k.run(f"record(None)\n{setup}")
        k.run(f"{header}{body}\ninside = entries(), torch._C._cuda_isHistoryEnabled()")
        seen.append(k.value("(inside, entries(), torch._C._cuda_isHistoryEnabled())"))

    use = k.report()["devices"]["cuda:0"]
    assert seen[1] == seen[0]
    assert (use["peak"], use["peak_exact"]) == (wanted, True)


def test_kineto_is_never_started_and_the_cpus_peak_is_still_exact(kernel):
    kernel.run(
        "import unittest.mock\nnative = torch._C._autograd\n"
        "prepare = native._prepare_profiler = unittest.mock.Mock(wraps=native._prepare_profiler)"
    )
    for setup in ("pass", "torch.ones(1, device='cuda');"):
        kernel.run(setup)
        use = use_of(kernel, "%%memtrack\npass\ntorch.ones(2**24);", "cpu")
        assert (use["peak"] - use["before"], use["peak_exact"], use["peak_line"]) == (64 * MIB, True, 3)
    assert kernel.value("prepare.call_count") == 0


@pytest.mark.real_gpu("the double's CUPTI records nothing")
def test_the_users_profiler_still_records_the_gpu(kernel):
    kernel.run("%%memtrack\nx = torch.ones(2**20, device='cuda')")
    kernel.run("with torch.profiler.profile() as profile:\n    x.exp()")

    assert kernel.value("sum(event.device_time_total for event in profile.key_averages())") > 0


@pytest.mark.real_gpu("the double has no cudaMallocAsync")
def test_without_a_history_the_peak_is_sampled_and_says_so(start_kernel):
    k = start_kernel(env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    k.run("%load_ext nbmem\nimport torch" + PRELUDE + "ones(512);")

    use = use_of(k, "%%memtrack\nt = ones(64)\ndel t\nones(8);")

    assert (use["peak"] >= 64 * MIB, use["peak_exact"]) == (True, False)


class TestLeftOn:
    """`%memtrack on`."""

    def test_a_notable_peak_gets_a_line_though_nothing_is_kept(self, k):
        k.run("torch.cuda.reset_peak_memory_stats()\n%memtrack on")
        k.run("pass")

        shown = k.run("ones(256).sum();").shown

        assert "cuda:0 unchanged" in shown
        assert "peak" in shown
        assert "at least" not in shown

    def test_below_the_lifetime_peak_the_samples_serve(self, k):
        k.run("ones(512)\n%memtrack on")
        level = k.value("torch.cuda.memory_allocated()")
        seen = "lambda: max(v for _, v in get_ipython()._nbmem.cell.measurement.sampling._own['cuda:0'])"
        wait = f"while ({seen})() < {level + 256 * MIB}:\n    time.sleep(0.01)"

        result = k.run(f"ones(8)\nt = ones(256)\n{wait}\ndel t")

        use = k.report()["devices"]["cuda:0"]
        assert (use["peak"] - level, use["peak_exact"]) == (256 * MIB, False)
        assert "peak at least" in result.shown

    def test_what_says_nothing_new_is_left_out(self, k):
        k.run("ones(512)\n%memtrack on")

        shown = k.run("ones(8)\nkept, small = ones(32), torch.ones(62)").shown

        assert shown.split()[2:4] == ["cuda:0", "+32"]
        assert "peak" not in shown
        assert "cpu" not in shown
        assert k.run("pass").shown == ""
        assert k.report()["devices"]["cuda:0"]["peak_exact"]
