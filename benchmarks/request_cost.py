"""The router's CPU for a warm 8k turn in a busy pool: for one that it picks, and for one that another replica picked.

It calls the routing code in process, in virtual time, and leaves out sockets and the indexing of KV events. Every
endpoint has 50 requests in flight, and all chats begin with the same system prompt.
"""

import heapq
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.common import machine, show
from extproc.index.events import BlockStored
from extproc.replication.messages import PeerMessage, RequestRouted, SharedPrompt
from extproc.types import BlockKeys, Endpoint, FirstToken, Outcome, Prompt, Request, ResponseStarted, Tokens, Usage
from tests.support.fleets import Bench
from tests.support.rig import CHAT, MODEL

IN_FLIGHT_EACH = 50
CHATS_EACH = 4
BLOCK = 16
SYSTEM_TOKENS = 1024
PREFILL_SECONDS = 0.2
DECODE_SECONDS = 12.3
SAMPLES = 3000
OWN = ("Own: choose and reserve", "Own: announce", "Own: events, response and release")
PEER = "Peer's: hear it begin, confirm it, and hear it end"

Life = Iterator[float]  # A request's steps. Each yields the seconds until the next.


class BusyPool:
    """One replica's picker under steady traffic, of which it picks one half and hears the other."""

    def __init__(self, endpoints: int, publishes: bool) -> None:
        self._bench = Bench(endpoints, publishes=publishes)
        self._shared = self._bench.shared_load("ours")
        self._publishes = publishes
        self._rng = np.random.default_rng(0)
        self._interval = (PREFILL_SECONDS + DECODE_SECONDS) / (endpoints * IN_FLIGHT_EACH)
        self._numbers = itertools.count()
        self._steps: list[tuple[float, int, Life]] = []
        self.seconds: Counter[str] = Counter()

        for number in range(endpoints):
            self._bench.serves(number, models=frozenset([MODEL]))
        system = self._tokens(SYSTEM_TOKENS)
        self._chats = []
        for endpoint in self._bench.endpoints * CHATS_EACH:
            history = np.concatenate([system, self._tokens(BLOCK * self._rng.integers(350, 500))])
            self._chats.append((endpoint, history))
            self._store(endpoint, history)

    def run(self, requests: int) -> None:
        clock = self._bench.clock
        for number in itertools.islice(self._numbers, requests):
            clock.now += self._interval
            endpoint, history = self._chats[self._rng.integers(len(self._chats))]
            tokens = np.concatenate([history, self._tokens(self._rng.integers(64, 700))])
            life = self._own(tokens) if number % 2 else self._peers(number, endpoint, tokens, len(history))
            heapq.heappush(self._steps, (clock.now, number, life))
            while self._steps[0][0] <= clock.now:
                _, number, life = heapq.heappop(self._steps)
                if seconds := next(life, None):
                    heapq.heappush(self._steps, (clock.now + seconds, number, life))
            # Writing routing history is the index's work, so it is done here and not timed.
            self._bench.tracker.expire(slack=0.2)

    def _own(self, tokens: Tokens) -> Life:
        choosing, announcing, following = OWN
        picker = self._bench.picker
        prompt = Prompt("local", [tokens], len(tokens), MODEL)
        request = self._timed(choosing, picker.with_prompt, Request(CHAT), prompt)
        reservation = self._timed(choosing, picker.schedule, request)
        route = reservation.route
        self._timed(announcing, self._shared.fill, PeerMessage("ours", 0), False)
        self._timed(following, picker.observe, reservation, ResponseStarted(200, route.addresses[0]))
        yield PREFILL_SECONDS
        endpoint = self._bench.pool.find(route.addresses[0])
        self._confirm(following, endpoint, request.keys.by_block_size[BLOCK][0], route.cached_tokens)
        self._timed(following, picker.observe, reservation, FirstToken())
        self._timed(announcing, self._shared.fill, PeerMessage("ours", 0), False)
        yield DECODE_SECONDS
        self._timed(following, picker.observe, reservation, Usage(route.cached_tokens))
        self._timed(following, picker.release, reservation, Outcome.DONE)
        self._timed(announcing, self._shared.fill, PeerMessage("ours", 0), False)

    def _peers(self, number: int, endpoint: Endpoint, tokens: Tokens, cached: int) -> Life:
        blocks = self._blocks(tokens)
        prompt = SharedPrompt(blocks.states.tobytes(), BLOCK, len(tokens), True, cached)
        routed = RequestRouted(number, endpoint.address, "", [prompt])
        self._timed(PEER, self._shared.receive, PeerMessage("theirs", 0, began=[routed]))
        yield PREFILL_SECONDS
        self._confirm(PEER, endpoint, blocks, cached)
        if not self._publishes:
            self._timed(PEER, self._shared.receive, PeerMessage("theirs", 0, started=[number]))
        yield DECODE_SECONDS
        self._timed(PEER, self._shared.receive, PeerMessage("theirs", 0, ended=[(number, "done")]))

    def _confirm(self, name: str, endpoint: Endpoint, blocks: BlockKeys, cached: int) -> None:
        if self._publishes:
            self._timed(name, self._bench.tracker.confirm, endpoint, blocks.array()[cached // BLOCK :], BLOCK)

    def _timed(self, name: str, call: Callable, *arguments: object):
        began = time.thread_time()
        result = call(*arguments)
        self.seconds[name] += time.thread_time() - began
        return result

    def _store(self, endpoint: Endpoint, tokens: Tokens) -> None:
        self._bench.caches.set_size(endpoint, BLOCK, 30_000)
        if self._publishes:
            hashes = self._blocks(tokens).keys.tolist()
            self._bench.caches.apply(endpoint, [BlockStored(hashes, None, tokens, BLOCK)])
        else:
            self._bench.index[endpoint].remember([self._blocks(tokens).array()])

    def _blocks(self, tokens: Tokens) -> BlockKeys:
        index = self._bench.index
        return index.block_keys(index.request_keys(Prompt("local", [tokens], len(tokens)), None), BLOCK)[0]

    def _tokens(self, count: int) -> Tokens:
        return self._rng.integers(10**5, size=count, dtype=np.uint32)


def measure(endpoints: int, publishes: bool) -> list[float]:
    """The mean seconds of each of our own request's stages, of their sum, and of a peer's request."""
    pool = BusyPool(endpoints, publishes)
    pool.run(endpoints * IN_FLIGHT_EACH)
    pool.seconds.clear()
    pool.run(SAMPLES)
    own = [pool.seconds[name] for name in OWN]
    return [seconds / (SAMPLES / 2) for seconds in (*own, sum(own), pool.seconds[PEER])]


def main() -> None:
    columns = {
        "8 endpoints": measure(8, publishes=True),
        "256 endpoints": measure(256, publishes=True),
        "256 with no KV events": measure(256, publishes=False),
    }
    names = (*OWN, "Own: in all", PEER)
    rows = [[name, *(f"{each[row] * 1e6:,.0f}" for each in columns.values())] for row, name in enumerate(names)]
    show(f"The router's CPU for a warm 8k turn, in µs, on {machine()}", ["Work", *columns], rows)


if __name__ == "__main__":
    main()
