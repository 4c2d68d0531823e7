"""Chooses the data-parallel rank that serves a request."""

from collections.abc import Mapping


class Balancer:
    """Follows the `X-data-parallel-rank` header, or else takes the rank with the fewest open requests."""

    def __init__(self, ranks: int) -> None:
        self.open_requests = [0] * ranks
        self._next = 0  # Ranks with equal loads take turns, starting with this one.

    def choose(self, headers: Mapping[str, str]) -> int:
        ranks = len(self.open_requests)
        try:
            rank = int(headers.get("X-data-parallel-rank", ""))
        except ValueError:  # vLLM also ignores a header that is not a number.
            rank = min(range(ranks), key=lambda each: (self.open_requests[each], (each - self._next) % ranks))
            self._next = (rank + 1) % ranks
        if not 0 <= rank < ranks:
            raise ValueError(f"This engine has no data-parallel rank {rank}.")
        return rank
