"""Replays recordings of a real vLLM through the simulated cache, one for each layout."""

import asyncio
import base64
import gzip
import json

import msgspec
import pytest

from extproc.sim import EngineConfig
from extproc.sim.events import to_wire
from extproc.sim.images import Image
from extproc.sim.metrics import metrics_page
from extproc.sim.scheduler import Scheduler
from tests.sim.test_recordings import DATA, SMOL, renumbered

MODELS = DATA / "models"
GEMMA = ("window:128",) * 5 + ("full",)
LAYOUTS = {
    "plain": {"num_blocks": 320},
    "window": {"num_blocks": 640, "cache_groups": GEMMA},
    "window-dense": {"num_blocks": 1536, "cache_groups": GEMMA, "retention_interval": 32},
    "window-only": {"num_blocks": 256, "cache_groups": ("window:256",)},
    "chunked": {"num_blocks": 1024, "cache_groups": ("chunked:256",) * 3 + ("full",)},
    "mamba": {"num_blocks": 256, "cache_groups": ("mamba",) * 3 + ("full",), "block_size": 96},
    "vision": {"num_blocks": 320},
    "eagle": {"num_blocks": 320, "speculation": "eagle"},
    "window-eagle": {"num_blocks": 768, "cache_groups": GEMMA[2:], "speculation": "eagle"},
    "lookahead": {"num_blocks": 128, "speculation": "lookahead"},
    "ranks": {"num_blocks": 256, "ranks": 2},
}


def recording(name):
    with gzip.open(MODELS / f"kv-events-{name}.jsonl.gz") as file:
        return [json.loads(line) for line in file]


def images_of(request):
    if not (features := request.get("features")):
        return []
    pairs = zip(features["mm_hashes"]["image"], features["mm_placeholders"]["image"], strict=True)
    return [Image(name, **place) for name, place in pairs]


def ranks_of(name):
    config = EngineConfig(SMOL, **{"block_size": 32} | LAYOUTS[name])
    return config, [Scheduler(config, lambda _: None, asyncio.Event()) for _ in range(config.ranks)]


def replay(name):
    """Return each request's name with our cached tokens and vLLM's, then our events, and then vLLM's."""
    config, schedulers = ranks_of(name)
    hits, ours, theirs = [], [], []
    for line in recording(name):
        if line["type"] == "zmq":
            theirs += msgspec.msgpack.decode(base64.b64decode(line["frames"][2]))[1]
            continue
        cache = schedulers[line.get("rank", 0)].cache
        output = line["output_token_ids"]
        prompt = (line["prompt_token_ids"], None, line["body"].get("cache_salt"), images_of(line))
        allocation = cache.admit(*prompt, max_tokens=len(output))
        for token in output[:-1]:
            cache.extend(allocation, token)
        cache.release(allocation)
        assert cache.in_use == 0
        hits.append((line["name"], allocation.cached_tokens, line["cached_tokens"]))
        ours += [to_wire(event, config) for event in cache.take_events()]
    return hits, *(renumbered([events])[0] for events in (ours, theirs))


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_request_has_the_recorded_hit_and_events(name):
    hits, ours, theirs = replay(name)
    assert len(hits) > 60
    assert [(request, cached, recorded) for request, cached, recorded in hits if cached != recorded] == []
    if LAYOUTS[name].get("speculation") == "eagle":
        # vLLM also allocates slots for draft tokens, so it makes the same evictions a few steps earlier.
        ours, theirs = (sorted(events, key=lambda event: event["type"]) for events in (ours, theirs))
    for number, (event, recorded) in enumerate(zip(ours, theirs, strict=True)):
        assert event == recorded, number


@pytest.mark.parametrize("name", [name for name in LAYOUTS if name != "lookahead"])
def test_metrics_have_the_recorded_series(name):
    def series(page):
        names = [line.rpartition(" ")[0] for line in page.splitlines() if line.startswith("vllm:")]
        return [(family, set(labels.split(","))) for family, labels in (each[:-1].split("{") for each in names)]

    ours = sorted(series(metrics_page(*ranks_of(name))), key=lambda each: each[0])
    theirs = sorted(series((MODELS / f"metrics-{name}.txt").read_text()), key=lambda each: each[0])
    for (family, labels), (recorded_family, recorded_labels) in zip(ours, theirs, strict=True):
        assert (family, labels - recorded_labels) == (recorded_family, set())
