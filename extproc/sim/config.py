"""The settings of one simulated engine. Each field is also a flag of `python -m extproc.sim`."""

from dataclasses import dataclass
from typing import Literal

from extproc.sim.groups import Group


@dataclass
class EngineConfig:
    """What the engine serves, where it listens, and which features of vLLM it has."""

    model: str  # A Hugging Face model name, or a folder. Only its tokenizer and chat template are read.
    served_names: tuple[str, ...] = ()  # As vLLM's --served-model-name.
    adapters: tuple[str, ...] = ()  # The names of the LoRA adapters.
    chat_template: str | None = None  # The text of a template to use instead of the model's own.

    # A port of 0 means any free port. None turns off the event socket or the replay socket.
    host: str = "127.0.0.1"
    port: int = 0
    events_port: int | None = 0
    replay_port: int | None = 0

    block_size: int = 16
    num_blocks: int = 4096
    max_model_len: int = 32768
    replay_buffer: int = 10000  # How many event batches are kept for replay.
    event_format: Literal["map", "array"] = "map"  # The msgpack type that each event is encoded as.
    byte_hashes: bool = False  # Whether events carry block hashes as bytes instead of 64-bit integers.
    prefix_caching: bool = True

    # Each group is `full`, `mla`, `window:TOKENS`, `chunked:TOKENS` or `mamba`. All share the `num_blocks` blocks.
    cache_groups: tuple[str, ...] = ("full",)
    retention_interval: int = 0  # As vLLM's --prefix-cache-retention-interval.
    # `eagle` drops a hit's last block, as in vLLM 0.32. `lookahead` hashes the token after each block, as in 0.35.
    speculation: Literal["off", "eagle", "lookahead", "ngram"] = "off"
    ranks: int = 1  # Each data-parallel rank has a cache of `num_blocks` blocks, and its own event and replay ports.

    image_token: str | None = None  # The token that stands for an image in a prompt. With None, images are refused.
    tokens_per_image: int = 144

    seconds_per_prefill_token: float = 0.0
    seconds_per_output_token: float = 0.0

    # These turn on the routes that not every vLLM has: `.../render`, `/tokenize` and `/kv_event_sources`.
    render: bool = True
    tokenize: bool = True
    event_sources: bool = True
    responses_store: bool = False  # Whether it serves /v1/responses, as with VLLM_ENABLE_RESPONSES_API_STORE=1.

    # As vLLM's --ssl-certfile: a PEM file with the certificate and its key. With it, the engine serves only HTTPS.
    ssl_certfile: str | None = None
    api_key: str | None = None  # As in vLLM, the key is required only on paths under /v1.

    def __post_init__(self) -> None:
        groups = self.groups
        if not groups or self.ranks < 1 or self.tokens_per_image < 1:
            raise ValueError("An engine needs at least one cache group, one rank and one token for each image.")
        if self.retention_interval and (self.retention_interval < 0 or self.retention_interval % self.block_size):
            raise ValueError("The retention interval must be 0 or a positive multiple of the block size.")
        if self.retention_interval and not any(group.sparse for group in groups):
            raise ValueError("A retention interval needs a window or mamba group.")
        if self.speculation == "eagle" and any(group.kind == "chunked" for group in groups):
            raise ValueError("vLLM cannot run EAGLE with a chunked group.")

    @property
    def groups(self) -> list[Group]:
        return [Group.parse(text) for text in self.cache_groups]

    @property
    def names(self) -> tuple[str, ...]:
        """The names under which the base model is served."""
        return self.served_names or (self.model,)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
