"""What the benchmark needs to know about the computer it runs on."""

import os
import platform
import resource
import sys
import time
from functools import cache
from pathlib import Path

NOTABLE_FEATURES = ("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8", "asimd", "asimddp", "bf16")


@cache
def _cpu_info() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().split("\n\n")[0].splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def cpu_features() -> list[str]:
    present = (_cpu_info().get("flags") or _cpu_info().get("Features", "")).split()
    return [feature for feature in NOTABLE_FEATURES if feature in present]


def cpu_name() -> str:
    info = _cpu_info()
    name = info.get("model name") or platform.processor() or platform.machine()
    # Cloud hosts give every generation the same name.
    return f"{name} (family {info['cpu family']}, model {info['model']})" if "cpu family" in info else name


def has_bfloat16() -> bool:
    return bool({"avx512_bf16", "bf16"} & set(cpu_features()))


def int8_products_saturate() -> bool:
    """Without VNNI, x86 adds pairs of int8 products in 16 bits, so the peers advise 7-bit weights."""
    features = set(cpu_features())
    return "avx2" in features and not features & {"avx_vnni", "avx512_vnni"}


def peak_memory_mb() -> float:
    # On Linux ru_maxrss starts from the parent's peak, which would hide a small engine.
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _cpu_seconds_of_others() -> float:
    """A counter of the CPU time that other processes have taken; constant where the system does not say."""
    stat = Path("/proc/stat")
    if not stat.exists():
        return 0.0
    user, nice, system, _idle, _waiting, _irq, _soft_irq, stolen = map(int, stat.read_text().split()[1:9])
    ours = os.times()
    own_seconds = ours.user + ours.system + ours.children_user + ours.children_system
    return (user + nice + system + stolen) / os.sysconf("SC_CLK_TCK") - own_seconds


class Interference:
    """Measures, from its creation on, how many of the cores that a timing needs go to other processes."""

    def __init__(self, threads: int) -> None:
        self._spare_cores = max(0, (os.cpu_count() or 1) - threads)
        self._start, self._others = time.perf_counter(), _cpu_seconds_of_others()

    def cores(self) -> float:
        # The counters tick every 10 ms, so a very short interval would be all rounding.
        elapsed = max(time.perf_counter() - self._start, 0.25)
        return max(0.0, (_cpu_seconds_of_others() - self._others) / elapsed - self._spare_cores)
