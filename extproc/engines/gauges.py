"""The few facts that we need from an engine's metrics page.

A page has hundreds of lines and is read every second for every endpoint, so the lines are found by name and the rest
is never parsed.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
_LONGEST_LINE = 16_384


@dataclass(frozen=True, slots=True)
class Gauges:
    started: float | None = None
    block_size: int | None = None
    blocks: int | None = None


def parse(page: str) -> Gauges:
    page = "\n" + page
    started = next((value for _, value in _samples(page, "process_start_time_seconds")), None)
    cache = next((dict(_LABEL.findall(labels)) for labels, _ in _samples(page, "vllm:cache_config_info")), {})
    return Gauges(started, _count(cache.get("block_size")), _count(cache.get("num_gpu_blocks")))


def _samples(page: str, name: str) -> Iterator[tuple[str, float]]:
    at = 0
    while (at := page.find(f"\n{name}", at)) >= 0:
        at += len(name) + 1
        end = page.find("\n", at, at + _LONGEST_LINE)
        line = page[at : end if end >= 0 else at + _LONGEST_LINE]
        if line.startswith(("{", " ")):  # Not a longer name that begins the same.
            labels, _, rest = line.rpartition("}")
            try:
                value = float(rest.split()[0])
            except (ValueError, IndexError):
                continue
            if math.isfinite(value):
                yield labels, value


def _count(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[1-9][0-9]{0,8}", text) else None
