"""A simulated vLLM server, for the demo, the tests and the benchmarks.

It has vLLM's API, prefix cache and KV events, and no model. It judges the rest of the package, so it shares no code
with it.
"""

from extproc.sim.config import EngineConfig
from extproc.sim.demo import sample_text, write_demo_model
from extproc.sim.engine import Engine

__all__ = ["Engine", "EngineConfig", "sample_text", "write_demo_model"]
