"""Loading the tokenizer of the model that the engines report."""

import threading

from extproc.prompts.errors import LoadError
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.tokenization.loader import TokenizerLoader
from extproc.tokenization.service import TokenizerService
from extproc.tokenization.sources import TokenizerState
from extproc.types import Endpoint, EndpointSpec, EngineInfo, Request


def running(root):
    endpoint = Endpoint(EndpointSpec("127.0.0.1", 8000), 0)
    endpoint.info = EngineInfo(root=root)
    return endpoint


async def test_a_tokenizer_that_cannot_be_had_is_tried_once_and_off_the_loop():
    threads = []

    def load(_):
        threads.append(threading.current_thread())
        raise LoadError("the hub is out of reach")

    state = TokenizerState()
    loader = TokenizerLoader([running("alias")], state, load, Checks())
    service = TokenizerService(state, None, Metrics(), Checks())
    assert not state.settled.is_set()
    for _ in range(3):
        await loader._poll()
        prompt = await service.tokenize(Request("/v1/completions", b'{"model": "alias", "prompt": "Hi"}'))
        assert (prompt.source, prompt.fallback) == ("approximate", "no-tokenizer")
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()
    assert "--tokenizer" in state.unavailable_reason
    assert state.settled.is_set()


async def test_a_rollout_changes_the_tokenizer_once_most_engines_have_changed(smol):
    state = TokenizerState()
    loaded = []

    def load(name):
        assert not state.settled.is_set()
        loaded.append(name)
        return smol

    pool = []
    loader = TokenizerLoader(pool, state, load, Checks())
    for root, expected in [("old", ["old"]), ("new", ["old"]), ("new", ["old", "new"])]:
        pool.insert(0, running(root))
        await loader._poll()
        assert loaded == expected
        assert state.settled.is_set()
