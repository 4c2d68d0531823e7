"""How many threads may tokenize: the container's CPU quota, less one core for the event loop."""

import math
import os
from pathlib import Path

_MOST = 64


def pool_size(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(int(min(cores, _quota(cgroup))) - 1, _MOST))


def _quota(cgroup: Path) -> float:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
        except (OSError, ValueError):  # Another cgroup version, or "max".
            continue
        if quota > 0:
            return quota / period
    return math.inf
