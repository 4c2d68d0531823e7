"""What it costs, in tokens, to run a LoRA adapter on an endpoint that may not have it loaded."""

from extproc.types import EngineFacts

_LOADING = 1024  # About a tenth of a second of prefill.
_WAITING_FOR_A_SLOT = 16_384  # The engine starts nothing for this adapter until another's requests have all ended.


def price(facts: EngineFacts, adapter: str) -> int:
    if facts.max_adapters is None or adapter in facts.active_adapters:
        return 0
    if len(facts.active_adapters) >= facts.max_adapters:
        return _WAITING_FOR_A_SLOT
    return 0 if adapter in facts.recent_adapters else _LOADING


def note_use(facts: EngineFacts, *adapters: str) -> None:
    """An engine keeps idle adapters loaded, and its gauge does not show them, so we imitate its LRU."""
    if facts.max_adapters:
        used = (*(name for name in facts.recent_adapters if name not in adapters), *adapters)
        facts.recent_adapters = used[-facts.max_adapters :]
