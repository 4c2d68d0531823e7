"""What the picker keeps of endpoints and requests: that it is bounded, purged, and judged for each request."""

import gc
import pickle
import types
from collections import deque

import pytest
from prometheus_client import generate_latest

from extproc.index.decoding import decode
from extproc.types import Endpoint, EndpointSpec, Outcome, Request
from tests.support.fleets import Bench, ids, payload, removed, request, stored

CONTAINERS = dict | set | list | tuple | deque


def reachable(root):
    """The data under `root`, without following code into the rest of the process."""
    found, todo = {}, [root]
    while todo:
        if id(each := todo.pop()) not in found and not isinstance(each, type | types.ModuleType | types.FunctionType):
            found[id(each)] = each
            todo += gc.get_referents(each)
    return list(found.values())


async def test_an_overloaded_endpoint_does_not_cost_other_requests_their_affinity():
    bench, prompts = Bench(3), [ids(641) for _ in range(3)]
    for number, prompt in enumerate(prompts):
        bench.feed(number, stored(prompt))
    for _ in range(50):
        await bench.pick(ids(2000), on=2)
    first, second, overloaded = [(await bench.choose(request(prompt))).endpoint.slot for prompt in prompts]
    assert (first, second) == (0, 1)
    assert overloaded != 2


async def test_what_may_cross_between_processes_is_plain_data():
    bench = Bench(1)
    tokenized = await bench.picker.prepare(request(ids(100), cache_salt="tenant"))
    reservation = bench.picker.schedule(tokenized)
    batch = decode(payload(stored(ids(32)), removed([1])))
    values = (tokenized.http, tokenized.prompt, tokenized.keys, reservation, batch)
    assert not [each for each in reachable(values) if isinstance(each, Endpoint)]
    http, prompt, keys, copy, events = pickle.loads(pickle.dumps(values))
    assert (http, copy) == (tokenized.http, reservation)
    assert prompt.sequences[0].tolist() == tokenized.prompt.sequences[0].tolist()
    assert [type(event) for event in events.events] == [type(event) for event in batch.events]
    assert bench.caches.overlap(keys).expected.tolist() == [[96]]
    bench.picker.release(copy, Outcome.ABORTED)
    assert bench.load(0) == [0, 0, 0]


async def test_nothing_is_kept_of_an_endpoint_that_left():
    bench = Bench(2, settings={"session_header": "session"})
    bench.feed(0, stored(ids(160)))
    picks = [await bench.pick(ids(161), on=0, model=f"m{n}", headers={"session": str(n)}) for n in range(6)]
    picks[0].finish(Outcome.DONE)
    bench.wait(3)
    picks[1].finish(Outcome.DONE)
    picks[2].responded(500, None)
    picks[3].first_token()
    bench.pool.update([bench.endpoints[1].spec])
    picks[4].first_token()
    for pick in picks:
        pick.finish(Outcome.DONE)
    bench.wait(3)
    assert [each for each in reachable(bench.parts) if isinstance(each, Endpoint)] == [bench.endpoints[1]]
    assert len(bench.index._holders._table) == 0


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/responses/r", b""), ("/v1/responses", b'{"model": "m", "input": "a", "previous_response_id": "r"}')],
)
async def test_asking_for_what_only_one_endpoint_has_ejects_no_other(path, body):
    bench = Bench(4)
    for _ in range(20):
        pick = await bench.send(Request(path, body))
        pick.responded(200 if pick.endpoint is bench.endpoints[0] else 404, None)
        pick.finish(Outcome.DONE)
    assert bench.outliers.out_of_service() == []


@pytest.mark.parametrize(("status", "body"), [(401, b"audio"), (404, b'{"model": "m"}')])
async def test_an_endpoint_that_alone_refuses_unread_requests_is_ejected(status, body):
    bench = Bench(4)
    for n in range(20):
        for each, answer in [(body, status if n % 4 == 1 else 200), (b'{"model": "typo"}', 404)]:
            pick = await bench.send(Request("/v1/rerank", each + b" " * n, subset={bench.endpoints[n % 4].address}))
            pick.responded(answer, None)
            pick.finish(Outcome.DONE)
    assert bench.outliers.out_of_service() == [1]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/rerank", b'{"documents": ["' + b"a" * 2**20 + b'"], "model": "b"}'),
        ("/v1/rerank", b'{"model": "b", "documents": ["' + b"a" * 2**23 + b'"]}'),
        ("/v1/completions", b'{"model": "b", "prompt": "cut sh'),
    ],
    ids=["last", "huge", "damaged"],
)
async def test_a_request_routed_on_load_still_goes_where_its_model_is(path, body):
    bench = Bench(2)
    for number, name in enumerate("ab"):
        bench.serves(number, models=frozenset(name))
    picks = [await bench.send(Request(path, body)) for _ in range(4)]
    assert {(pick.route.token_source, pick.endpoint) for pick in picks} == {("none", bench.endpoints[1])}


async def test_a_model_that_left_with_its_endpoint_ejects_no_other():
    bench = Bench(2)
    (await bench.pick(ids(20), on=0, model="poet")).finish(Outcome.DONE)
    bench.pool.update([bench.endpoints[1].spec])
    for _ in range(5):
        (await bench.pick(ids(20), model="poet")).responded(404, None)
    assert bench.outliers.out_of_service() == []


@pytest.mark.parametrize("churn", [False, True])
async def test_no_map_grows_with_unique_prompts_sessions_and_adapters_or_with_passing_endpoints(monkeypatch, churn):
    caps = ["scheduling.sessions._MAX_SESSIONS", "load.outliers._MAX_SIGNATURES", "scheduling.cost._MAX_PREFIXES"]
    for cap in [*caps, "index.cache._MAX_ADAPTERS"]:
        monkeypatch.setattr(f"extproc.{cap}", 4)
    bench, sizes = Bench(2, settings={"session_header": "session"}, max_bytes=5000), []
    bench.endpoints[0].metrics.max_adapters = 2
    for n in range(100):
        if churn:
            bench.pool.update([bench.endpoints[0].spec, EndpointSpec("127.0.0.1", 9000 + n)])
        prefix, name = ids(64), f"name-{n}"
        bench.feed(0, stored(prefix), stored(ids(16), lora_name=name))
        for prompt, model in [(prefix + ids(33), None), (ids(33), name)]:
            (await bench.pick(prompt, model=model, headers={"session": f"{n}{model}"})).finish(Outcome.DONE)
        bench.wait(3)
        if n in (39, 99):
            sizes.append(sum(len(each) for each in reachable(bench.parts) if isinstance(each, CONTAINERS)))
    assert sizes[1] < sizes[0] + 30


def test_the_size_of_the_index_and_what_it_gave_up_are_exported():
    bench = Bench(1, max_bytes=10_000)
    bench.metrics.registry.register(bench.state())
    bench.feed(0, stored(ids(3200)))
    bench.wait(1)
    lines = generate_latest(bench.metrics.registry).decode().splitlines()
    values = {line.split()[0]: float(line.split()[-1]) for line in lines if line.startswith("kvpick_index")}
    kept = values['kvpick_index_blocks{endpoint="127.0.0.1:8000"}']
    assert 0 < kept <= 100
    assert values["kvpick_index_evictions_total"] == 200 - kept
    assert values["kvpick_index_bytes"] > 0


async def test_orphans_and_undecodable_events_are_shown_for_each_endpoint():
    bench = Bench(2)
    bench.feed(0, stored(ids(32), parent=99))
    subscriber = bench.subscriber(1)
    await subscriber.decode(payload(7, {}, stored(ids(16))))
    await subscriber.apply()
    rows = bench.state().json()["endpoints"]
    assert [(row["orphan_blocks"], row["event_errors"]) for row in rows] == [(2, 0), (0, 2)]
