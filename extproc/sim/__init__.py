"""A simulated vLLM server, for the demo, the tests and the benchmarks.

It has vLLM's HTTP API, prefix cache and KV events, but runs no model. The tests check the picker against it, so it
imports nothing from the rest of `extproc`: a mistake in shared code would pass on both sides.

- `__main__`: runs one engine as a process, with `python -m extproc.sim`.
- `config`: the settings of one engine.
- `engine`: starts, stops and restarts the server.
- `api`: the HTTP routes, and the validation of requests.
- `replies`: the JSON of chat and completion responses.
- `metrics`: the `/metrics` page.
- `ranks`: chooses the data-parallel rank for a request.
- `scheduler`: queues requests, and paces prefill and decode.
- `blocks`: the prefix cache.
- `groups`: the kinds of cache group.
- `allocation`: one request's block hashes and blocks.
- `pool`: the blocks that the groups share, and their eviction.
- `events`: publishes and replays KV events over ZMQ.
- `model`: tokenizes prompts, and makes up answers.
- `chat`: renders chat templates.
- `images`: expands image placeholders.
- `demo`: a tiny tokenizer that needs no download, and sample text.

Add a route in `api.Api`, a setting in `config.EngineConfig`, and a fault that tests can switch on in `api.Controls`.
`test_recordings.py` and `test_layouts.py` in `tests/sim` compare this package with recordings of a real vLLM.
"""

from extproc.sim.config import EngineConfig
from extproc.sim.demo import sample_text, write_demo_model
from extproc.sim.engine import Engine

__all__ = ["Engine", "EngineConfig", "sample_text", "write_demo_model"]
