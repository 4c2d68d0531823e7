import pytest

from extproc.engines.gauges import Gauges, parse
from tests.support import RECORDINGS

SGLANG = """
sglang:num_running_reqs{model_name="m",tp_rank="0"} 3.0
sglang:num_running_reqs{model_name="m",tp_rank="1"} 3.0
sglang:num_queue_reqs{model_name="m"} 2.0
sglang:token_usage{model_name="m"} 0.25
sglang:page_size{model_name="m"} 1.0
sglang:max_total_num_tokens{model_name="m"} 161721.0
sglang:prompt_tokens_total{model_name="m"} 900.0
sglang:cached_tokens_total{model_name="m",cache_source="device"} 300.0
sglang:cached_tokens_total{model_name="m",cache_source="host"} 100.0
"""


def test_the_recorded_vllm_pages():
    plain = parse((RECORDINGS / "metrics.txt").read_text())
    assert plain == Gauges(
        1798177251.11,
        32,
        128,
        4096,
        ranks=(0,),
        prefix_caching=True,
        queried=15958,
        hit=4928,
        running=0,
        waiting=0,
        usage=0,
        generated=173,
    )
    adapters = parse((RECORDINGS / "metrics-lora.txt").read_text())
    assert (adapters.max_adapters, adapters.active_adapters) == (1, set())


def test_each_rank_has_its_own_gauges_and_its_share_of_the_blocks():
    page = (RECORDINGS / "models/metrics-ranks.txt").read_text()
    readings = [parse(page, rank) for rank in (None, 0, 1)]
    assert [(each.ranks, each.blocks, each.hit) for each in readings] == [((0, 1), 256, 11488)] * 2 + [
        ((0, 1), 256, 7904)
    ]


@pytest.mark.parametrize(
    ("labels", "tokens"),
    [
        ('num_cpu_blocks="500"', 8000),
        ('kv_offloading_size="2.0",kv_cache_memory_bytes="1073741824"', 3200),
        ('kv_offloading_size="2"', 6400),
        ('kv_offloading_size="None"', 0),
    ],
)
def test_the_size_of_an_offload_tier(labels, tokens):
    assert parse(f'vllm:cache_config_info{{block_size="16",num_gpu_blocks="100",{labels}}} 1').offload_tokens == tokens


def test_an_sglang_page():
    assert parse(SGLANG) == Gauges(None, 1, 161721, queried=900, hit=400, running=3, waiting=2, usage=0.25)


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-1", "x", ""])
def test_a_senseless_value_is_unknown(value):
    assert parse(f'vllm:num_requests_waiting {value}\nvllm:cache_config_info{{block_size="{value}"}} 1') == Gauges()
