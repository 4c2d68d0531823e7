"""Where the stages of a pick meet: admission, prefill, sessions and context."""

import json

import pytest

from extproc.prompts.errors import TokenizeError
from extproc.prompts.template import ChatTemplate
from extproc.types import EndpointSpec, RefusedError, Request
from tests.support.fleets import Bench, ids, request

LOW = {"x-llm-d-inference-objective": "low"}


async def test_a_saturated_prefiller_sheds_and_holds_what_would_need_it():
    bench = Bench(0, settings={"hold": True})
    bench.pool.update([EndpointSpec("127.0.0.1", 1, role="prefill"), EndpointSpec("127.0.0.1", 2, role="decode")])
    bench.policies.objectives = {"low": -1}
    assert (await bench.pick(ids(20_000))).route.headers["x-prefiller-host-port"] == "127.0.0.1:1"
    with pytest.raises(RefusedError, match="saturated"):
        await bench.pick(ids(1000), headers=LOW)
    assert bench.picker.schedule(await bench.picker.prepare(request(ids(1000)))) is None
    await bench.pick(ids(100))


async def test_a_request_for_no_api_of_ours_is_never_held():
    bench = Bench(1, settings={"hold": True})
    await bench.pick(ids(20_000))
    assert bench.picker.schedule(await bench.picker.prepare(Request("/v1/models")))


async def test_a_long_queue_is_released_a_few_at_a_time():
    bench, released = Bench(0, settings={"hold_for_endpoints": True}), []
    for _ in range(50):
        bench.flow_control.enqueue(await bench.picker.prepare(request(ids(20))), released.append)
    bench.pool.update([EndpointSpec("127.0.0.1", 1)])
    bench.flow_control.dispatch(bench.picker.schedule)
    assert 0 < len(released) < 20
    for _ in range(10):
        bench.flow_control.dispatch(bench.picker.schedule)
    assert len(released) == 50


async def test_a_session_stays_at_home_and_keeps_its_fallbacks():
    bench = Bench(3, settings={"session_header": "s", "fallback_endpoints": 2, "emit_endpoint_scores": True})
    first, second = [(await bench.pick(ids(100), headers={"s": "1"})).route for _ in range(2)]
    assert second.addresses[0] == first.addresses[0] == max(second.scores, key=second.scores.get)
    assert len(set(second.addresses)) == 3


async def test_the_output_that_is_asked_for_counts_towards_the_context():
    bench = Bench(2)
    bench.serves(0, context=2048)
    bench.serves(1, context=4096)
    for prompt, output, slots in [(1500, 548, [0, 1]), (1500, 549, [1]), (3000, 5000, [1])]:
        assert (await bench.choose(request(ids(prompt), max_tokens=output))).costs.slots.tolist() == slots


def test_indented_json_counts_towards_the_limits_of_a_template():
    deep = json.loads("[" * 400 + "1," * 30_000 + "1" + "]" * 400)
    with pytest.raises(TokenizeError) as raised:
        ChatTemplate("{% set x = tools | tojson(indent=4) if tools %}").render({"tools": deep})
    assert raised.value.reason in ("too-large", "template-limit")
