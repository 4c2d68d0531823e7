"""How often an engine's metrics and KV events are read. Whatever judges their age takes the pace from here.

A scrape costs about a millisecond, and a read of events about half of that however few there are. So each engine of a
large pool is read less often.
"""

_SMALL_POOL = 32
_MAX_BUSY_SECONDS = 5.0
_MAX_IDLE_SECONDS = 10.0
_SMALL_POOL_EVENT_SECONDS = 0.25
_MIN_EVENT_SECONDS = 0.05  # A prefill step takes about this long, so more frequent reads would show little more.
_MAX_EVENT_SECONDS = 1.0  # This must stay well below the time that `tracker` waits for an ended request's events.


def scrape_seconds(pool_size: int, idle: bool = False) -> float:
    """The time between two scrapes of one engine. `idle` means that its last two readings were the same."""
    seconds = (pool_size / _SMALL_POOL) ** 2
    if seconds <= 1:
        return 1.0
    return min(2 * seconds, _MAX_IDLE_SECONDS) if idle else min(seconds, _MAX_BUSY_SECONDS)


def event_seconds(pool_size: int) -> float:
    """How long the events of a busy engine are left to gather."""
    ratio = pool_size / _SMALL_POOL
    seconds = _SMALL_POOL_EVENT_SECONDS * max(ratio, ratio**2)
    return min(max(seconds, _MIN_EVENT_SECONDS), _MAX_EVENT_SECONDS)
