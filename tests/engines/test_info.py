"""One odd field in an engine's answer does not cost us the rest of it."""

from unittest.mock import AsyncMock

import pytest

from extproc.engines.info import read_info, read_ports
from extproc.types import Endpoint, EndpointSpec, EngineError, EngineInfo

RANK_1 = Endpoint(EndpointSpec("127.0.0.1", 8000, rank=1), 0)


def answering(answers):
    def answer(_, path):
        if path not in answers:
            raise EngineError("not found", 404)
        return answers[path]

    return AsyncMock(json=AsyncMock(side_effect=answer))


@pytest.mark.parametrize(
    ("length", "context"), [(4096, 4096), ("4096", 4096), ("auto", None), (None, None), (-1, None)]
)
async def test_a_model_list(length, context):
    cards = [{"id": "base", "max_model_len": length}, {"id": "poet", "parent": "base", "root": 7}]
    info = await read_info(answering({"/v1/models": {"data": cards}}), RANK_1)
    assert info == EngineInfo(frozenset(["base"]), frozenset(["poet"]), "base", context)


@pytest.mark.parametrize(
    ("answers", "ports"),
    [
        ({"/kv_event_sources": {"0": None, "1": {"endpoint": "tcp://*:6000"}}}, (6000, None)),
        ({"/kv_event_sources": {}}, (None, None)),
        ({"/kv_event_sources": {"status": "ok"}}, None),
        ({"/server_info": {"kv_events": {"endpoint_port_base": 6000}, "kv_events_config": {}}}, (6001, None)),
        ({"/server_info": {"kv_events_config": '{"replay_endpoint": "tcp://*:7000"}'}}, (5558, 7001)),
        ({"/server_info": {"kv_events_config": None}}, (None, None)),
        ({"/server_info": {"kv_events_config": {"a": 1}}}, None),
        ({"/server_info": {}}, None),
    ],
)
async def test_reported_event_ports(answers, ports):
    reported = await read_ports(answering(answers), RANK_1)
    assert (reported and reported[:2]) == ports
