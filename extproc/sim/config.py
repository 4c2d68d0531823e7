"""The settings of one simulated engine. Each field is also a flag of `python -m extproc.sim`."""

from dataclasses import dataclass
from typing import Literal


@dataclass
class EngineConfig:
    model: str  # A hub name or a folder.
    served_names: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    chat_template: str | None = None  # The template's text.
    host: str = "127.0.0.1"
    port: int = 0  # For all three ports, 0 is any free one and None is off.
    events_port: int | None = 0
    replay_port: int | None = 0
    block_size: int = 16
    num_blocks: int = 4096
    max_model_len: int = 32768
    replay_buffer: int = 10000
    event_format: Literal["map", "array"] = "map"
    byte_hashes: bool = False
    prefix_caching: bool = True
    seconds_per_prefill_token: float = 0.0
    seconds_per_output_token: float = 0.0
    render: bool = True
    tokenize: bool = True
    event_sources: bool = True
    api_key: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The names under which the base model is served."""
        return self.served_names or (self.model,)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
