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
    assert plain == Gauges(1798177251.11, 32, 128, True, 15958, 4928, 0, 0, 0, generated=173)
    adapters = parse((RECORDINGS / "metrics-lora.txt").read_text())
    assert (adapters.max_adapters, adapters.active_adapters) == (1, set())


def test_an_sglang_page():
    assert parse(SGLANG) == Gauges(None, 1, 161721, None, 900, 400, 3, 2, 0.25)


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-1", "x", ""])
def test_a_senseless_value_is_unknown(value):
    assert parse(f'vllm:num_requests_waiting {value}\nvllm:cache_config_info{{block_size="{value}"}} 1') == Gauges()
