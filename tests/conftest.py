import contextlib
import os

import pytest

from tests.support.kernel import Kernel

os.environ["NBMEM_STRICT"] = "1"
# Tests run side by side on few cores, where spinning OpenMP threads would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    monkeypatch.setenv("NBMEM_HOME", str(tmp_path / ".nbmem"))


@pytest.fixture
def start_kernel(tmp_path):
    """Starts bare kernels in this test's folder: `start_kernel(shm="16m", env={...})`."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(contextlib.closing(Kernel(tmp_path, **options)))


@pytest.fixture
def kernel(start_kernel):
    """A new kernel with nbmem loaded and torch imported."""
    started = start_kernel()
    started.run("%load_ext nbmem\nimport torch")
    return started


@pytest.fixture(scope="module")
def module_kernel(tmp_path_factory):
    with contextlib.closing(Kernel(tmp_path_factory.mktemp("kernel"))) as started:
        yield started


@pytest.fixture
def warm_kernel(module_kernel):
    """Like `kernel`, but one process serves the module, with its variables and nbmem reset."""
    module_kernel.forget()
    module_kernel.run("%load_ext nbmem\nimport torch")
    return module_kernel
