import subprocess
import sys

import pynvml
import pytest
import torch

from nbmem.devices import nvml, registry
from nbmem.records.settings import Settings
from nbmem.sampler.service import Sampler
from nbmem.scope import Scope
from nbmem.units import GIB, MIB
from tests.support.accelerators import Gpu, Hardware
from tests.support.kernel import wait_for

pytestmark = pytest.mark.skipif(not hasattr(torch.xpu, "memory"), reason="the stand-ins need torch 2.6")


@pytest.fixture
def hardware(monkeypatch):
    yield Hardware(monkeypatch)
    nvml._library.cache_clear()


@pytest.fixture(params=list(registry.BACKENDS))
def used(request, hardware):
    """(its name, the hardware) of a device that holds tensors, for each back end."""
    gpu = Gpu()
    hardware.driver([gpu] if request.param == "cuda" else [])
    getattr(hardware, request.param)([gpu])
    registry.saw(f"{request.param}:0")
    return f"{request.param}:0", gpu


def test_every_back_end_reports_its_device(used):
    name, gpu = used
    [found] = registry.read()

    assert (found.device, found.allocated, found.reserved, found.free) == (
        name,
        300 * MIB,
        512 * MIB,
        gpu.free,
    )
    assert found.name
    assert found.total > found.free
    assert found.unified == name.startswith("mps")
    assert (found.lifetime_peak, found.fragmented) in ((600 * MIB, 64 * MIB), (None, None))


def test_every_back_end_counts_its_cache_as_available_and_can_empty_it(used):
    name, gpu = used
    room = gpu.total - gpu.others - gpu.allocated
    assert registry.available(name) == registry.available(name.partition(":")[0]) == room
    assert registry.available(name.replace("0", "7")) is None

    registry.empty_caches()

    assert registry.read()[0].free == room


def test_every_back_end_survives_a_faulted_device(used):
    name, gpu = used
    gpu.faulted = True

    registry.empty_caches()
    assert registry.read() == ()
    assert registry.available(name) in (None, gpu.free, gpu.total - gpu.others)


def test_every_back_end_joins_the_timeline(used):
    name, gpu = used
    sampling = Sampler(Settings).begin(Scope(), "", "", detail=True)
    gpu.allocated = 400 * MIB
    wait_for(lambda: any(it.name == name and 400 * MIB in it.values for it in sampling.snapshot().series))
    gpu.allocated = 100 * MIB
    [found] = [series for series in sampling.stop().series if series.name == name]

    assert (found.values[0], max(found.values), found.values[-1]) == (300 * MIB, 400 * MIB, 100 * MIB)
    assert found.limit == gpu.total - gpu.others


@pytest.mark.parametrize("kind", list(registry.BACKENDS))
def test_no_back_end_starts_its_device(hardware, kind):
    hardware.mps([Gpu(faulted=True)])

    registry.empty_caches()
    assert not registry.BACKENDS[kind].active()
    assert registry.read() == ()
    assert registry.available(kind) is None


def test_gpus_are_matched_by_uuid_and_unused_ones_are_left_out(hardware):
    small, big = Gpu("GPU-1", total=8 * GIB), Gpu("GPU-2", total=80 * GIB)
    unused = Gpu("GPU-3", allocated=0, reserved=0)
    hardware.driver([small, unused, big])
    hardware.cuda([big, unused, small])

    assert [(gpu.device, gpu.free) for gpu in registry.read()] == [
        ("cuda:0", big.free),
        ("cuda:2", small.free),
    ]
    assert registry.available("cuda:1") == unused.free
    assert registry.available("cuda") == registry.available("cuda:2")


def test_a_mig_instance_is_asked_rather_than_its_parent(hardware):
    instance = Gpu("MIG-7", total=5 * GIB)
    hardware.driver([Gpu(error=pynvml.NVML_ERROR_NO_PERMISSION)], [instance])
    hardware.cuda([instance])

    assert registry.read()[0].free == instance.free


@pytest.mark.parametrize(
    ("error", "unified"), [(pynvml.NVML_ERROR_NOT_SUPPORTED, True), (pynvml.NVML_ERROR_GPU_IS_LOST, False)]
)
def test_what_nvml_cannot_say_is_unknown(hardware, error, unified):
    gpu = Gpu(name="\xf8 not UTF-8", error=error)
    hardware.driver([gpu])
    hardware.cuda([gpu])
    [found] = registry.read()

    assert (found.total, found.free, found.unified, found.allocated) == (gpu.total, None, unified, 300 * MIB)


def test_without_nvml_torchs_own_figures_remain(hardware):
    hardware.cuda([Gpu()], is_integrated=1)
    [found] = registry.read()

    assert (found.total, found.free, found.unified) == (16 * GIB, None, True)


@pytest.mark.parametrize(
    ("visible", "order", "second_name", "device", "expected"),
    [
        (None, None, "Test GPU", "cuda:1", 1),
        ("1, 0", None, "Test GPU", "cuda", 1),
        (None, None, "Faster GPU", "cuda:0", None),
        (None, "PCI_BUS_ID", "Faster GPU", "cuda:0", 0),
        ("GPU-bb", None, "Faster GPU", "cuda:0", 1),
        ("GPU-", None, "Test GPU", "cuda:0", None),
        ("MIG-c", None, "Test GPU", "cuda:0", 2),
        ("", None, "Test GPU", "cuda:0", None),
        ("0,-1,1", None, "Test GPU", "cuda:2", None),
    ],
)
def test_before_cuda_starts_a_gpu_is_named_only_when_certain(
    hardware, monkeypatch, visible, order, second_name, device, expected
):
    gpus = [Gpu(), Gpu("GPU-bbbb", second_name, total=24 * GIB), Gpu("MIG-c", total=5 * GIB)]
    hardware.driver(gpus[:2], gpus[2:])
    for name, value in (("CUDA_VISIBLE_DEVICES", visible), ("CUDA_DEVICE_ORDER", order)):
        if value is not None:
            monkeypatch.setenv(name, value)

    assert registry.available(device) == (None if expected is None else gpus[expected].free)


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cuda:x", ""])
def test_a_bad_device_name_is_refused(device):
    with pytest.raises(ValueError, match="is not a device"):
        registry.available(device)


def test_devices_and_the_doctor_import_no_torch_and_print_nothing():
    program = """if 1:
        import sys
        from nbmem.devices import registry
        from nbmem.sampler.doctor import doctor
        assert registry.read() == ()
        registry.available("cuda"), registry.empty_caches(), doctor()
        assert "torch" not in sys.modules"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True)

    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
