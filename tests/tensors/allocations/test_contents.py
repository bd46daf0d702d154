"""What is inside a peak, on the CPU and on CUDA, against arithmetic."""

import sys

import pytest

from nbmem.units import MIB

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="lines inside functions are not traced")

ENGINE = """import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(64, 256, False), nn.Tanh(), nn.Linear(256, 64, False)
    def forward(self, x):
        hidden = self.gate(self.up(x))
        return self.down(hidden)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.h, self.reentrant = nn.ModuleList(Block() for _ in range(3)), None
    def forward(self, x):
        for block in self.h:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x
def fit(model, optimizer, batches):
    for rows in batches:
        optimizer.zero_grad()
        x = torch.ones(rows, 64, device=next(model.parameters()).device, requires_grad=True)
        model(x).sum().backward()
        optimizer.step()
"""
# With 4,096 rows, a block's input takes 1 MiB and its hidden layer 4 MiB. Each weight takes 64 KiB.
WEIGHT = 64 * 256 * 4


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def k(warm_kernel, device):
    (warm_kernel.folder / "engine.py").write_text(ENGINE)
    warm_kernel.run(
        f"%config NbMem.display = 'text'\nimport engine\ndevice = {device!r}\nnet = engine.Net().to(device)\n"
        "adam = torch.optim.Adam(net.parameters())\nengine.fit(net, adam, [1])"
    )
    return warm_kernel


def tracked(k, device, cell):
    k.run(f"%%memtrack\n{cell}")
    report = k.report()
    use = report["devices"][device]
    for phase in use["phases"].values():
        assert sum(phase["parts"].values()) == phase["peak"]
    return use, {row["name"]: row for row in report["modules"] if row["device"] == device}


def test_a_function_in_another_cell_gives_its_line_and_its_variables(k, device):
    made = "torch.empty({}, 2**18, device=device)"
    k.run(f"def spike():\n    small = {made.format(2)}\n    large = {made.format(40)}")
    cell = f"In [{k.value('get_ipython().execution_count') - 1}]"
    use, _ = tracked(k, device, "spike()")

    assert (use["peak_source"], use["peak_line"], use["phases"]) == (f"{cell}:3", 2, {})
    largest = [(row["holder"], row["source"], row["role"], row["bytes"]) for row in use["peak_tensors"][:2]]
    assert largest == [
        ("large", f"{cell}:3", "temporaries", 40 * MIB),
        ("small", f"{cell}:2", "temporaries", 2 * MIB),
    ]


# The tracer rests after three steps, and on CUDA a long run of equal steps is passed over.
@pytest.mark.parametrize("batches", ["[4096] * 2", "[8] * 300 + [4096] + [8] * 20"])
def test_the_largest_step_has_its_tensors_phases_and_modules(k, device, batches):
    use, modules = tracked(k, device, f"engine.fit(net, adam, {batches})")

    assert use["peak_source"] == "engine.py:23"
    assert list(use["phases"]) == ["forward", "backward", "optimizer"]
    assert use["phases"]["backward"]["peak"] == use["peak"]
    assert use["phases"]["forward"]["parts"]["activations"] // MIB in (14, 15)  # the input may be counted
    assert use["phases"]["optimizer"]["parts"]["activations"] < MIB
    saved = next(row for row in use["peak_tensors"] if row["role"] == "activations")
    assert saved == {
        "holder": "hidden",
        "module": "net.h[*].gate",
        "source": "engine.py:9",
        "role": "activations",
        "count": 3,
        "bytes": 12 * MIB,
    }
    block = modules["net.h[1]"]
    sizes = [block[part] for part in ("parameters", "gradients", "optimizer", "activations")]
    assert sizes == [2 * WEIGHT, 2 * WEIGHT, pytest.approx(4 * WEIGHT, abs=8), 5 * MIB]
    assert modules["net"]["parameters"] == 6 * WEIGHT
    assert max(map(sum, zip(*use["step"]["parts"].values(), strict=True))) == use["peak"]


ALIKE = """
def network(width):
    layers = torch.nn.Linear(64, width), torch.nn.Tanh(), torch.nn.Linear(width, 64)
    return torch.nn.Sequential(*layers).to(device)
def train(network, sgd, x):
    loss = network(x).sum()
    sgd.zero_grad()
    loss.backward()
    sgd.step()
    return loss
def fit(widths):
    actor, critic = map(network, widths)
    sgd = torch.optim.SGD([*actor.parameters(), *critic.parameters()])
    for i in range(60):
        x = torch.ones(4096 + 64 * (i == 50), 64, device=device)
        first = train(actor, sgd, x)
        second = train(critic, sgd, x)
"""


@pytest.mark.parametrize(("widths", "wider"), [((256, 1024), "critic"), ((1024, 256), "actor")])
def test_networks_that_are_built_alike_and_take_turns_keep_their_names(k, device, widths, wider):
    k.run(ALIKE)

    use, _ = tracked(k, device, f"fit({widths})")

    saved = max(
        (row for row in use["peak_tensors"] if row["role"] == "activations"), key=lambda r: r["bytes"]
    )
    assert (saved["module"], saved["bytes"]) == (f"{wider}[1]", 4160 * 1024 * 4)


@pytest.mark.parametrize("name", ["actor", "critic"])
def test_a_network_is_not_named_where_nothing_tells_it_from_another(k, device, name):
    larger = f"train({name}, sgd, x.repeat(1 + (i == 50), 1))"
    k.run(ALIKE.replace("(i == 50)", "0").replace(f"train({name}, sgd, x)", larger))

    use, _ = tracked(k, device, "fit((1024, 1024))")

    (saved,) = (
        row for row in use["peak_tensors"] if row["role"] == "activations" and row["bytes"] == 32 * MIB
    )
    assert saved["module"] in (None, f"{name}[1]")


def test_a_validation_that_follows_the_training_has_its_layer(k, device):
    k.run(
        "def run():\n    for _ in range(6):\n        net(torch.ones(8, 64, device=device)).sum().backward()\n"
        "    for rows in torch.utils.data.DataLoader([16384], None):\n"
        "        with torch.no_grad():\n            net(torch.ones(rows, 64, device=device))"
    )
    use, _ = tracked(k, device, "run()")

    assert (use["peak_source"], use["phases"]["forward"]["peak"]) == ("engine.py:9", use["peak"])
    largest = [(row["module"].split(".")[-1], row["role"], row["bytes"]) for row in use["peak_tensors"][:2]]
    assert sorted(largest) == [("gate", "temporaries", 16 * MIB), ("up", "temporaries", 16 * MIB)]


EPOCHS = """
def one_pass(loader, training):
    for rows in loader:
        with torch.set_grad_enabled(training):
            loss = net(torch.ones(rows[0], 64, device=device)).sum()
        if training:
            adam.zero_grad()
            loss.backward()
            adam.step()
def run(kinds):
    rows = [8]
    loader = torch.utils.data.DataLoader(range(6), None, collate_fn=lambda _: rows)
    for training, rows[0] in kinds:
        one_pass(loader, training)
"""
COUNTS_MODULES_TRACED = """
from nbmem.tensors.allocations.model_watch import ModelWatch
def counted(watch, result, returned=ModelWatch.returned):
    traced.append(None)
    returned(watch, result)
traced, ModelWatch.returned = [], counted
"""


def test_later_epochs_are_not_traced_again(kernel, device):
    (kernel.folder / "engine.py").write_text(ENGINE)
    kernel.run(f"import engine\ndevice = {device!r}\nnet = engine.Net().to(device)")
    kernel.run("adam = torch.optim.Adam(net.parameters())" + EPOCHS + COUNTS_MODULES_TRACED)
    counts = []
    for epochs in (2, 12):
        kernel.run("traced.clear()")
        tracked(kernel, device, f"run([(True, 8), (False, 8)] * {epochs})")
        counts.append(kernel.value("len(traced)"))

    assert 0 < counts[1] <= counts[0]


@pytest.mark.parametrize("before", ["[(True, 8)] * 4", "[(True, 8), (False, 8)] * 3"])
def test_an_evaluation_on_the_training_loader_has_its_layer(k, device, before):
    k.run(EPOCHS)
    use, _ = tracked(k, device, f"run({before} + [(False, 16384)])")

    assert (use["peak_source"], use["phases"]["forward"]["peak"]) == ("engine.py:9", use["peak"])
    assert {row["module"].split(".")[-1] for row in use["peak_tensors"][:2]} == {"gate", "up"}


KEEPS = """import collections, types
def run():
    recent, log = collections.deque(maxlen=12), types.SimpleNamespace(outputs=[])
    for _ in range(20):
        out = net(torch.ones(4096, 64, device=device))
        adam.zero_grad()
        out.pow(2).sum().backward()
        adam.step()
        {keep}
"""


@pytest.mark.parametrize(
    ("keep", "holder", "least"),
    [
        ("recent.append(out.detach())", "recent[*]", 11),
        ("log.outputs.append(out.detach())", "log.outputs[*]", 18),
    ],
)
def test_what_a_function_kept_from_earlier_steps_has_its_container_and_line(k, device, keep, holder, least):
    k.run(KEEPS.format(keep=keep))
    use, _ = tracked(k, device, "run()")

    (kept,) = (row for row in use["peak_tensors"] if row["holder"] == holder)
    assert (kept["role"], kept["module"], kept["source"]) == ("temporaries", "net.h[2].down", "engine.py:10")
    assert (least if device != "cpu" else 2) <= kept["count"] <= least + 1  # the CPU may go without addresses
    assert use["phases"]["forward"]["parts"]["activations"] // MIB in (14, 15, 16)
    assert use["phases"]["optimizer"]["parts"]["activations"] == 0


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda:0"])
def test_a_long_leak_has_all_its_tensors_though_most_steps_are_passed_over(k, device):
    k.run(KEEPS.format(keep="log.outputs.append(out.detach())").replace("(20)", "(900)"))
    k.run("torch.cuda.reset_peak_memory_stats()")
    use, _ = tracked(k, device, "run()")

    kept = use["peak_tensors"][0]
    assert (use["peak"], use["peak_exact"]) == (k.value("torch.cuda.max_memory_allocated()"), True)
    assert (kept["holder"], kept["source"]) == ("log.outputs[*]", "engine.py:10")
    assert kept["count"] in (897, 898, 899)


OTHERS_OF_ITS_SIZE = """targets = []
def run():
    batches, outputs = [torch.ones(4096, 64, device=device) for _ in range(4)], []
    for i in range(30):
        out = net(batches[i % 4])
        out.sum().backward()
        targets.append(batches[0] * 2)
        if i < 8:
            outputs.append(out.detach())
    targets.clear()
"""


def test_a_container_gets_no_other_tensors_of_its_size(k, device):
    k.run(OTHERS_OF_ITS_SIZE)
    use, _ = tracked(k, device, "run()")

    for name, most in (("batches", 4), ("outputs", 8)):
        assert 0 < sum(row["count"] for row in use["peak_tensors"] if name in (row["holder"] or "")) <= most


@pytest.mark.parametrize("device", [pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_a_batch_that_every_step_saves_stays_an_activation(k, device):
    k.run(
        "def run():\n    x = torch.ones(4096, 64, device=device)\n    for i in range(12):\n"
        "        spike = torch.ones(i, 2**20, device=device)\n        net(x).sum().backward()"
    )
    use, _ = tracked(k, device, "run()")

    assert [row["role"] for row in use["peak_tensors"] if row["holder"] == "x" and not row["module"]] == [
        "activations"
    ]


GROWS = """import time
class Both(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = engine.Net(), engine.Net()
    def forward(self, x, deep):
        return self.last(self.first(x).repeat(2, 1)) if deep else self.first(x)
both = Both().to(device)
def run():
    for epoch in range(3):
        for _ in torch.utils.data.DataLoader(range(60 if epoch == 2 else 6), None):
            both.zero_grad()
            both(torch.ones(2048, 64, device=device), epoch == 2).sum().backward()
            time.sleep(0.02)
if device != "cpu":
    torch.cuda.reset_peak_memory_stats()
"""


def test_a_model_that_grows_in_a_later_epoch_has_its_new_layers(k, device):
    k.run(GROWS)
    use, _ = tracked(k, device, "run()")

    saved = next(row for row in use["peak_tensors"] if row["role"] == "activations")
    assert (saved["module"], saved["bytes"]) == ("both.last.h[*].gate", 12 * MIB)


@pytest.mark.parametrize(
    ("call", "activations"),
    [("loss.backward()", 0), ("(loss / 4).backward()", 0), ("loss.backward(retain_graph=True)", 16)],
)
def test_an_output_is_an_activation_only_while_a_graph_holds_it(k, device, call, activations):
    k.run(
        "def run():\n    x = torch.ones(4096, 64, device=device)\n    out = net(x)\n"
        f"    loss = out.pow(2).sum()\n    {call}\n    adam.step()"
    )
    use, _ = tracked(k, device, "run()")

    assert use["phases"]["forward"]["parts"]["activations"] // MIB in (15, 16)
    assert use["phases"]["optimizer"]["parts"]["activations"] == activations * MIB
    assert use["step"]["parts"]["activations"][-1] == activations * MIB
    assert max(map(sum, zip(*use["step"]["parts"].values(), strict=True))) == use["peak"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_model_saves_only_its_blocks_inputs(k, device, reentrant):
    k.run(f"net.reentrant = {reentrant}")
    use, modules = tracked(k, device, "engine.fit(net, adam, [4096] * 2)")

    assert use["phases"]["backward"]["peak"] == use["peak"]
    assert modules["net.h[1]"]["activations"] == MIB
    assert "net.h[1].gate" not in modules


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda:0"])
def test_a_fit_that_clears_up_as_lightnings_does_keeps_its_parts_and_modules(k, device):
    clear = "torch._C._cuda_clearCublasWorkspaces()"
    use, modules = tracked(k, device, f"{clear}\nengine.fit(net, adam, [4096] * 2)\nnet.cpu()\n{clear}")

    assert modules["net"]["parameters"] == 6 * WEIGHT
    assert use["peak_parts"]["gradients"] <= 6 * WEIGHT
    assert use["peak_parts"]["workspace"] > MIB


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"])
def test_a_compiled_model_is_not_compiled_again(k, device):
    k.run(
        "graphs = []\n"
        "def backend(graph, inputs):\n    graphs.append(len(graph.graph.nodes))\n    return graph\n"
        "fast = torch.compile(net, backend=backend, fullgraph=True)"
    )
    first, _ = tracked(k, device, "engine.fit(fast, adam, [4096] * 2)")
    k.run("engine.fit(fast, adam, [4096])")
    use, modules = tracked(k, device, "engine.fit(fast, adam, [4096] * 5)")

    assert len(k.value("graphs")) == 1
    assert (use["peak"], use["peak_source"]) == (pytest.approx(first["peak"], rel=0.01), "engine.py:23")
    assert use["phases"]["forward"]["parts"]["activations"] >= 14 * MIB
    assert [row["parameters"] for name, row in modules.items() if name.endswith(".h[1]")] == [2 * WEIGHT]


@pytest.mark.parametrize("device", ["cpu"])
def test_another_trace_function_is_left_alone_and_the_report_says_what_is_missing(k, device):
    k.run("import sys\ndef theirs(*arguments): pass\nsys.settrace(theirs)")
    try:
        use, _ = tracked(k, device, "engine.fit(net, adam, [4096] * 2)")
        assert k.value("sys.gettrace() is theirs")
    finally:
        k.run("sys.settrace(None)")

    assert use["peak_source"] == "engine.py:23"
    assert use["phases"]["forward"]["parts"]["activations"] >= 14 * MIB
    assert any("no debugger" in remark for remark in k.report()["remarks"])
