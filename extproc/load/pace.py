"""How often an engine's metrics are read. Whatever judges the age of a reading takes the pace from here.

A scrape costs about a millisecond. So a large pool is scraped less often, down to once in five seconds.
"""

_SMALL_POOL = 32
_MAX_BUSY_SECONDS = 5.0
_MAX_IDLE_SECONDS = 10.0


def scrape_seconds(pool_size: int, idle: bool = False) -> float:
    """The time between two scrapes of one engine. `idle` means that its last two readings were the same."""
    seconds = (pool_size / _SMALL_POOL) ** 2
    if seconds <= 1:
        return 1.0
    return min(2 * seconds, _MAX_IDLE_SECONDS) if idle else min(seconds, _MAX_BUSY_SECONDS)
