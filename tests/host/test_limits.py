import ctypes
import os
import struct
import subprocess
import sys

import psutil
import pytest

from nbmem.host import cgroup, footprint, heap, limits, process, process_tree
from nbmem.host.state import state_folder
from nbmem.units import GIB, MIB

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
V1_UNLIMITED = 9223372036854771712
V2_MOUNT = "31 25 0:26 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNTS = (
    "40 36 0:36 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    "41 36 0:37 {top} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)


@pytest.fixture
def machine(tmp_path):
    """Writes a machine with 64 GiB of RAM, and gives the folder that stands for its root."""

    def write(groups, mounts, files, *, available=60 * GIB, overcommit=0):
        meminfo = {
            "MemTotal": 64 * GIB,
            "MemAvailable": available,
            "CommitLimit": 32 * GIB,
            "Committed_AS": 31 * GIB,
        }
        everything = {
            "proc/self/cgroup": groups,
            "proc/self/mountinfo": mounts,
            "proc/meminfo": "".join(f"{name}:  {count // 1024} kB\n" for name, count in meminfo.items()),
            "proc/sys/vm/overcommit_memory": overcommit,
            **{f"sys/fs/cgroup/{name}": text for name, text in files.items()},
        }
        for name, text in everything.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n", newline="\n")
        return str(tmp_path)

    return write


def test_version_2_in_a_container_counts_shared_memory_but_not_cached_files(machine):
    stat = f"anon {GIB}\nfile {2 * GIB}\nshmem {GIB}\ninactive_file {768 * MIB}\nactive_file {256 * MIB}"
    files = {
        "memory.max": 4 * GIB,
        "memory.high": "max",
        "memory.current": 3 * GIB,
        "memory.stat": stat,
        "memory.events": "low 0\nmax 31\noom 3\noom_kill 2",
        "cpu.max": "150000 100000",
    }
    root = machine("0::/", V2_MOUNT, files)

    assert limits.memories(root=root)[1] == (4 * GIB, 2 * GIB, "cgroup")
    assert cgroup.oom_kills(root) == 2
    assert cgroup.cores(root) == 1.5


def test_only_the_part_of_the_kernels_own_memory_that_it_can_drop_is_free(machine):
    stat = f"slab {3 * GIB}\nslab_reclaimable {2 * GIB}\nslab_unreclaimable {GIB}\nfile {GIB}\nshmem {GIB}"
    root = machine("0::/", V2_MOUNT, {"memory.max": 4 * GIB, "memory.current": 4 * GIB, "memory.stat": stat})

    assert cgroup.memory(64 * GIB, root) == (4 * GIB, 2 * GIB)


@pytest.mark.parametrize("refused", [False, True])
def test_on_macos_a_process_is_as_large_as_its_footprint(monkeypatch, refused):
    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)
    def proc_pid_rusage(pid, version, out):
        # rusage_info_v0: a UUID, six other figures, the resident size, the footprint, the start and the exit
        usage = struct.pack("16x10Q", *[1] * 6, GIB, 300 * GIB, 5, 0)
        ctypes.memmove(out, usage, len(usage))
        return -1 if refused or (pid, version) != (os.getpid(), 0) else 0

    monkeypatch.setattr(footprint, "_proc_pid_rusage", lambda: proc_pid_rusage)
    with monkeypatch.context() as mac:
        mac.setattr(sys, "platform", "darwin")
        found = process.resident()

    assert found == pytest.approx(psutil.Process().memory_info().rss if refused else 300 * GIB, abs=8 * MIB)


def test_the_ancestor_with_the_least_room_wins_even_with_a_higher_limit(machine):
    files = {
        "job/memory.max": 16 * GIB,
        "job/memory.current": 15 * GIB,
        "job/step/memory.max": "max",
        "job/step/memory.high": 8 * GIB,
        "job/step/memory.current": GIB,
        "job/step/task/memory.max": "max",
        "job/step/task/cpu.max": "max 100000",
    }
    root = machine("0::/job/step/task", V2_MOUNT, files)

    assert cgroup.memory(64 * GIB, root) == (16 * GIB, GIB)
    assert cgroup.cores(root) is None


def test_a_hybrid_host_is_read_from_version_1(machine):
    files = {
        "memory/memory.limit_in_bytes": V1_UNLIMITED,
        "memory/a/b/memory.limit_in_bytes": 2 * GIB,
        "memory/a/b/memory.usage_in_bytes": 2 * GIB,
        "memory/a/b/memory.stat": f"inactive_file 1\ntotal_inactive_file {GIB}",
        "memory/a/b/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 7",
        "cpu,cpuacct/a/cpu.cfs_quota_us": 50000,
        "cpu,cpuacct/a/cpu.cfs_period_us": 100000,
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
        "unified/memory.max": MIB,
    }
    root = machine("4:memory:/a/b\n2:cpu,cpuacct:/a\n0::/", V1_MOUNTS.format(top="/"), files)

    assert cgroup.memory(64 * GIB, root) == (2 * GIB, GIB)
    assert cgroup.oom_kills(root) == 7
    assert limits.cores(root) == 0.5


@pytest.mark.parametrize("top", ["/kubepods/pod1/box", "/elsewhere"])
def test_a_container_that_sees_only_its_own_group_still_finds_its_pods_limit(machine, top):
    files = {
        "memory/memory.limit_in_bytes": V1_UNLIMITED,
        "memory/memory.usage_in_bytes": GIB,
        "memory/memory.stat": f"hierarchical_memory_limit {3 * GIB}",
    }
    root = machine("4:memory:/kubepods/pod1/box", V1_MOUNTS.format(top=top), files)

    assert cgroup.memory(64 * GIB, root) == (3 * GIB, 2 * GIB)


@pytest.mark.parametrize(
    ("groups", "mounts", "files"),
    [
        ("0::/", V2_MOUNT, {"memory.max": "max", "memory.current": GIB}),
        ("0::/", V2_MOUNT, {"memory.max": 128 * GIB, "memory.current": GIB}),
        ("0::/", V2_MOUNT, {"memory.max": "?", "memory.current": "", "cpu.max": "1 0"}),
        ("0::/../..", V2_MOUNT, {}),
        ("0::/", "", {}),
        ("nonsense", "more - nonsense", {}),
    ],
)
def test_no_limit_or_unreadable_files_give_no_cgroup(machine, groups, mounts, files):
    root = machine(groups, mounts, files)

    assert cgroup.memory(64 * GIB, root) is None
    assert cgroup.oom_kills(root) is None
    assert cgroup.cores(root) is None


@linux
@pytest.mark.parametrize(
    ("state", "tightest"),
    [
        ({}, (8 * GIB, 6 * GIB, "cgroup")),
        ({"available": 2 * GIB}, (64 * GIB, 2 * GIB, "RAM")),
        ({"overcommit": 2}, (32 * GIB, GIB, "commit")),
    ],
)
def test_the_tightest_limit_is_the_one_with_least_free(machine, state, tightest):
    root = machine("0::/", V2_MOUNT, {"memory.max": 8 * GIB, "memory.current": 2 * GIB}, **state)

    assert limits.memory(root=root) == tightest


@pytest.fixture
def child():
    """A process that holds 100 MiB of its own and has mapped 100 MiB of a file."""
    program = """if 1:
        import mmap, os, sys, tempfile
        file = tempfile.TemporaryFile(dir=".")
        file.write(bytes(100 << 20)); file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.find(b"x")
        own = b"x" * (100 << 20)
        print(os.getpid(), flush=True); sys.stdin.read()"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1) as started:
        yield int(started.stdout.readline())


@linux
def test_private_memory_leaves_out_mapped_files(child):
    assert 100 * MIB < process.private(child) < 140 * MIB
    assert process.sizes(child).resident > 200 * MIB
    assert process.mapped_files(child) >= 100 * MIB


@linux
def test_an_address_space_limit_counts_what_is_mapped(child):
    import resource

    most = process.sizes(child).virtual + 50 * MIB
    resource.prlimit(child, resource.RLIMIT_AS, (most, most))

    assert limits.memory(child) == (most, 50 * MIB, "address space")


def test_a_process_is_known_until_it_ends():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as started:
        assert started.pid in process_tree.descendants(os.getpid())
        assert process_tree.birth(started.pid) == process_tree.birth(started.pid) is not None
        started.communicate(b"\n")

    assert process_tree.birth(started.pid) is None
    assert process.private(started.pid) is None


def test_limits_agree_with_psutil_and_count_open_files(tmp_path):
    found = limits.limits()

    assert 0 <= found.memory_free <= found.memory_limit
    assert limits.memories()[0].limit == psutil.virtual_memory().total
    if sys.platform != "darwin":
        assert process.resident() == pytest.approx(psutil.Process().memory_info().rss, abs=8 * MIB)
    assert 0 < found.cores <= os.cpu_count()
    if sys.platform == "win32":
        assert 0 <= found.commit_used <= found.commit_limit
    else:
        before = process.open_files()
        with open(tmp_path / "one", "w"):
            assert process.open_files() == before + 1


@pytest.mark.parametrize(("value", "ranks"), [("4", 4), ("0", 1), ("many", 1), ("", 1)])
def test_local_ranks(monkeypatch, value, ranks):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", value)

    assert limits.local_ranks() == ranks


@pytest.mark.parametrize("on_thread", [False, True])
def test_the_free_heap_is_what_trimming_returns(on_thread):
    if heap.free_heap() is None:
        pytest.skip("needs glibc 2.33")
    program = f"""if 1:
        import threading
        from nbmem.host import heap, process
        blocks = []
        fill = threading.Thread(target=lambda: blocks.extend(b"x" * (50_000 + i % 2) for i in range(2000)))
        (fill.start(), fill.join()) if {on_thread} else fill.run()
        blocks = blocks[9::10]
        free, before = heap.free_heap(), process.resident()
        heap.trim()
        print(free, before - process.resident(), heap.free_heap())"""
    free, returned, left = map(int, subprocess.check_output([sys.executable, "-c", program]).split())

    assert free > 80 * MIB
    assert returned == pytest.approx(free, rel=0.1)
    assert left < 8 * MIB


def test_the_state_folder_is_absolute_and_is_not_made_by_asking(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NBMEM_HOME", "state")

    assert state_folder() == tmp_path / "state"
    assert not state_folder().exists()


def test_an_array_that_is_aligned_like_a_threads_heap_is_not_taken_for_one():
    if heap.free_heap() is None:
        pytest.skip("needs glibc 2.33")
    program = """if 1:
        import ctypes, mmap, threading
        from nbmem.host import heap
        blocks = []
        fill = threading.Thread(target=lambda: blocks.extend(b"x" * (50_000 + i % 2) for i in range(2000)))
        fill.start(), fill.join()
        blocks = blocks[9::10]
        before, array = heap.free_heap(), mmap.mmap(-1, 2**30, mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(array))
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(-start % 2**26), mmap.PROT_READ)
        print(before, heap.free_heap())"""
    before, after = map(int, subprocess.check_output([sys.executable, "-c", program]).split())

    assert after == pytest.approx(before, abs=MIB)
    assert after > 80 * MIB
