"""Cache groups, speculation, ranks and images, through the simulated engine's sockets."""

import random

import aiohttp
import msgspec
import pytest
import zmq

from extproc.sim import Engine, EngineConfig, write_demo_model
from extproc.sim.blocks import BlockCache
from extproc.sim.events import Publisher
from extproc.sim.groups import Group
from tests.sim.test_engine import batch, cached, connected, metric, post, serving, would_wait_for_subscribers
from tests.sim.test_layouts import MODELS, recording
from tests.sim.test_recordings import SMOL

CHAT = "/v1/chat/completions"
IMAGE_TOKEN = "<|endoftext|>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_demo_model(tmp_path_factory.mktemp("model")))


def about(*urls):
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": [{"type": "text", "text": "What is this?"}, *images]}]}


@pytest.mark.parametrize(
    ("options", "hits"),
    [
        ({"cache_groups": ("mla",)}, [0, 96, 96]),
        ({"cache_groups": ("window:32", "full")}, [0, 0, 96]),
        ({"cache_groups": ("window:32", "full"), "retention_interval": 16}, [0, 96, 96]),
        ({"cache_groups": ("window:32", "full"), "retention_interval": 64}, [0, 64, 96]),
        ({"cache_groups": ("window:32",)}, [0, 0, 0]),
        ({"cache_groups": ("mamba", "full")}, [0, 0, 96]),
        ({"speculation": "eagle"}, [0, 80, 80]),
        ({"speculation": "lookahead"}, [0, 80, 80]),
        ({"speculation": "ngram"}, [0, 96, 96]),
    ],
)
async def test_three_questions_about_one_document(model, options, hits):
    async with serving(model, **options) as (_, http):
        assert [await cached(http, 0, prompt=[1] * 96 + [question] * 70) for question in (2, 3, 4)] == hits
        if "speculation" in options:
            assert await metric(http, "vllm:spec_decode_num_drafts_total") == 3


@pytest.mark.parametrize(
    "options",
    [
        {"cache_groups": ()},
        {"cache_groups": ("window",)},
        {"cache_groups": ("full:8",)},
        {"cache_groups": ("mamba",), "retention_interval": 17},
        {"cache_groups": ("chunked:64",), "speculation": "eagle"},
        {"retention_interval": 16},
        {"ranks": 0},
    ],
)
def test_impossible_settings_are_refused(options):
    with pytest.raises(ValueError, match=r"group|interval"):
        EngineConfig("model", **options)


@pytest.mark.parametrize("speculation", ["off", "eagle", "lookahead"])
@pytest.mark.parametrize("layout", ["window:6", "mamba full", "window:9 chunked:8 mamba mla"])
def test_overlapping_requests_stay_within_their_reservations(layout, speculation):
    rng = random.Random(0)
    groups = [Group.parse(text) for text in layout.split()]
    cache = BlockCache(20 * len(groups), 4, groups=groups, speculation=speculation)
    running = {}
    for _ in range(1000):
        prompt = [1] * rng.randint(1, 30) + [rng.randint(2, 4)] * rng.randint(0, 12)
        if allocation := cache.admit(prompt, max_tokens=(length := rng.randint(1, 12))):
            running[allocation] = length
        for allocation in list(running):
            assert allocation.reserved >= 0
            running[allocation] -= 1
            if running[allocation]:
                cache.extend(allocation, 1)
            else:
                cache.release(allocation)
                del running[allocation]
    for allocation in running:
        cache.release(allocation)
    assert cache.in_use == 0
    assert cache.admit([5] * cache.max_tokens)


async def test_each_rank_has_its_own_cache_and_events(model):
    async with serving(model, ranks=2) as (engine, http):
        sources = await (await http.get("/kv_event_sources")).json()
        ports = [int(sources[rank][key].rpartition(":")[2]) for key in ("endpoint", "replay_endpoint") for rank in "01"]
        assert ports == engine.events_ports + engine.replay_ports
        with connected(zmq.SUB, engine) as subscriber:
            assert await would_wait_for_subscribers(engine, 1)
            subscriber.connect(f"tcp://127.0.0.1:{engine.events_ports[1]}")
            await engine.wait_for_subscribers()
            http.headers["X-data-parallel-rank"] = "1"
            assert [await cached(http, 1), await cached(http, 1), engine.sequences] == [0, 32, [None, 0]]
            assert msgspec.msgpack.decode((await subscriber.recv_multipart())[2])[2] == 1
        assert await metric(http, 'vllm:prefix_cache_hits_total{engine="1"') == 32
        http.headers["X-data-parallel-rank"] = "0"
        assert [await cached(http, 1), engine.sequences, engine.requests[-1].rank] == [0, [0, 0], 0]
        http.headers["X-data-parallel-rank"] = "2"
        assert (await post(http, 1)).status == 400
        await engine.restart()
        assert (engine.sequences, engine.events_ports + engine.replay_ports) == ([None, None], ports)


def test_given_ports_are_offset_by_the_rank():
    publisher = Publisher(EngineConfig("model", events_port=5600, replay_port=5700, ranks=3), 2)
    assert (publisher.port, publisher.replay_port) == (5602, 5702)


async def test_ranks_take_turns_unless_one_is_busier(model):
    async with serving(model, ranks=2) as (engine, http):
        assert [(await post(http, 1)).headers["x-sim-rank"] for _ in range(4)] == list("0101")
        engine.gate.clear()
        body = {"prompt": [1], "stream": True}
        held = [await http.post("/v1/completions", json=body, headers={"X-data-parallel-rank": "0"}) for _ in range(2)]
        held += [await post(http, 1, stream=True) for _ in range(3)]
        assert [response.headers["x-sim-rank"] for response in held] == list("00110")


async def test_images_are_part_of_the_block_hashes(model):
    async with serving(model, image_token=IMAGE_TOKEN, tokens_per_image=40) as (engine, http):
        rendered = await (await http.post(f"{CHAT}/render", json=about("data:a") | {"mm_payload": "none"})).json()
        [name] = rendered["features"]["mm_hashes"]["image"]
        assert rendered["features"]["mm_placeholders"] == {"image": [{"offset": 3, "length": 40}]}
        assert rendered["token_ids"][3:43] == [0] * 40
        with connected(zmq.SUB, engine) as subscriber:
            await engine.wait_for_subscribers()
            for url in ("data:a", "data:b", "data:a"):
                await http.post(CHAT, json=about(url) | {"max_tokens": 1})
            _, [stored] = await batch(subscriber)
        assert stored["extra_keys"] == [[[name, 3]], [[name, -13]], [[name, -29]]]
        assert [request.cached_tokens for request in engine.requests] == [0, 0, 48]


async def test_a_model_without_an_image_token_refuses_images(model):
    async with serving(model) as (_, http):
        assert (await http.post(CHAT, json=about("data:a"))).status == 400


async def test_chats_with_images_give_the_recorded_ids_and_placeholders():
    template = (MODELS / "configs" / "vision.jinja").read_text()
    config = EngineConfig(SMOL, chat_template=template, image_token="<empty_output>")
    requests = [line for line in recording("vision") if line.get("features")]
    assert requests
    async with Engine(config) as engine, aiohttp.ClientSession(f"http://{engine.address}") as http:
        for request in requests:
            rendered = await (await http.post(f"{CHAT}/render", json=request["body"])).json()
            assert rendered["token_ids"] == request["prompt_token_ids"], request["name"]
            assert rendered["features"]["mm_placeholders"] == request["features"]["mm_placeholders"]
