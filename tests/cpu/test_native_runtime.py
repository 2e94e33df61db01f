"""What surrounds the kernels: threads, memory, the fallback to PyTorch, and the machine's limits."""

import os
import signal
import threading
import time

import pytest
from random_models import random_sequences, random_spec, run
from test_native_backend import assert_identical, backend, error

from fourfold.backends import machine
from fourfold.backends.cpu import lowering, program, team
from fourfold.backends.cpu.backend import CpuBackend
from fourfold.backends.reference import ReferenceBackend


def helper_switches():
    helpers = [thread.native_id for thread in threading.enumerate() if thread.name == "fourfold"]
    assert helpers
    states = []
    for helper in helpers:
        with open(f"/proc/self/task/{helper}/stat") as file:
            fields = file.read().split()
        states.append((fields[2], fields[13], fields[14]))
    return states


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="reads threads' states from /proc")
def test_threads_sleep_when_idle_and_wake_for_work():
    spec = random_spec("decoder", 0)
    native, sequences = backend(spec), random_sequences(spec, [40])
    before = run(native, spec, sequences)
    for _ in range(6000):  # a minute, for a machine too busy to let them finish spinning
        if {state for state, *_ in helper_switches()} == {"S"}:
            break
        time.sleep(0.01)
    asleep = helper_switches()
    time.sleep(0.05)
    assert helper_switches() == asleep
    assert {state for state, *_ in asleep} == {"S"}
    assert_identical(run(native, spec, sequences), before)


def test_a_long_step_returns_to_python_for_ctrl_c(monkeypatch):
    spec = random_spec("decoder", 0)
    native, sequences = backend(spec), random_sequences(spec, [40])
    expected, slices, run_slice = run(native, spec, sequences), [], team.Team.run

    def interrupted(self, steps, count, *rest):
        slices.append(count)
        run_slice(self, steps, count, *rest)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(program, "_SLICE_WORK", 10_000)
    with monkeypatch.context() as patch:
        patch.setattr(team.Team, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run(native, spec, sequences)
    assert slices == [1]
    assert_identical(run(native, spec, sequences), expected)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("kind", "tolerance"), [(CpuBackend, 0), (ReferenceBackend, 1e-5)])
def test_a_forked_process_can_go_on(kind, tolerance):
    spec = random_spec("decoder", 0)
    parent, sequences = backend(spec, kind=kind), random_sequences(spec, [200])
    expected = run(parent, spec, sequences)
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(0 if error(run(parent, spec, sequences), expected) <= tolerance else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_an_op_with_no_kernel_runs_in_pytorch(monkeypatch):
    for name in ("normalize", "rotate", "select", "pool"):
        monkeypatch.delitem(lowering.core.LOWERERS, name)
    spec = random_spec("encoder", 1)
    native, sequences = backend(spec), random_sequences(spec, [9, 30])
    assert any(isinstance(call, lowering.Fallback) for call in native.program("embedding").calls)
    expected = run(backend(spec, kind=ReferenceBackend), spec, sequences, program="embedding")
    assert error(run(native, spec, sequences, program="embedding"), expected) < 2e-5


def container(root, groups, files):
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/\n", {"sys/fs/cgroup/cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"sys/fs/cgroup/cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"sys/fs/cgroup/cpu.max": "50000 100000\n"}, 1),
        ("0::/a/b\n", {"sys/fs/cgroup/a/b/cpu.max": "max 100000", "sys/fs/cgroup/a/cpu.max": "200000 100000"}, 2),
        (
            "4:cpu,cpuacct:/docker/1\n",
            {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("4:cpu:/\n", {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "1000"}, 64),
    ],
)
def test_p25_a_quota_on_a_large_host_sets_the_thread_count(groups, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    assert machine.cores(container(tmp_path, groups, files)) == cores


def test_p25_so_does_an_affinity_mask(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 40}, raising=False)
    assert machine.cores(tmp_path) == 2


def test_the_cache_is_sized_by_a_containers_memory(tmp_path):
    assert machine.memory(container(tmp_path, "0::/\n", {"sys/fs/cgroup/memory.max": "1073741824\n"})) == 2**30
