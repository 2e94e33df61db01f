"""How much of this machine the process may use, with a container's limits counted."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def cores(root: Path = Path("/")) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [*_limits(root, "", "cpu.max"), *_limits(root, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    # Rounded down: threads that outrun a quota are all stopped until its next period.
    return max(1, min([allowed, *(math.floor(quota / period) for quota, period in limits)]))


def memory(root: Path = Path("/")) -> int:
    limits = [*_limits(root, "", "memory.max"), *_limits(root, "memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *(limit for (limit,) in limits)])


def cache_bytes() -> int:
    """What a model's cache pages may take: a third of memory, which leaves room for weights and activations."""
    return memory() // 3


def _limits(root: Path, controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in those files, for this process's control group and each above it. "" is version 2's."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller not in controllers.split(","):
                continue
            for level in (Path(group), *Path(group).parents):
                folder = root / "sys/fs/cgroup" / controller / level.relative_to("/")
                with suppress(OSError, ValueError):  # no such file, or "max"
                    numbers = [int(word) for name in names for word in (folder / name).read_text().split()]
                    if numbers[0] > 0:
                        yield numbers
