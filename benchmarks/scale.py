"""A pick among 1,000 endpoints with ten million blocks, beside one among 8, and the memory that a block takes."""

import asyncio
import statistics
import time

import numpy as np

from benchmarks import request_cost
from benchmarks.common import machine, resident_bytes, show
from benchmarks.testbed import TOKENIZER, Chats
from extproc.index.events import BlockStored
from extproc.prompts.tokenizer import ChatTokenizer
from extproc.tokenization.files import load_tokenizer
from extproc.types import Outcome, Request
from tests.support.fleets import Bench
from tests.support.rig import CHAT

BLOCKS_EACH, CHATS, SAMPLES = 10_000, 64, 2000


async def filled(endpoints: int, model: ChatTokenizer, bodies: list[bytes]) -> Bench:
    """Every endpoint holds the chats' first message, and has four requests running. One holds the rest of each chat."""
    bench, rng = Bench(endpoints, model), np.random.default_rng(0)
    prompts = [(await bench.picker.prepare(Request(CHAT, body))).prompt.sequences[0] for body in bodies]

    def store(endpoint, tokens) -> None:
        blocks = len(tokens) // 16
        bench.caches.apply(
            endpoint, [BlockStored(rng.integers(2**63, size=blocks).tolist(), None, tokens[: 16 * blocks], 16)]
        )

    for number, endpoint in enumerate(bench.endpoints):
        bench.caches.set_size(endpoint, 16, BLOCKS_EACH)
        for tokens in (prompts[0][:1024], *prompts[number::endpoints]):
            store(endpoint, tokens)
        while (room := BLOCKS_EACH - len(bench.index[endpoint])) > 0:
            store(endpoint, tokens := rng.integers(10**5, size=16 * min(room, 2500), dtype=np.uint32))
        for _ in range(4):
            await bench.pick(tokens[:1024].tolist(), on=number)
    return bench


async def main() -> None:
    model, chats = load_tokenizer(TOKENIZER), Chats()
    first = chats.history(10_000)[0]
    histories = [[first, *chats.history(8192)[1:]] for _ in range(CHATS)]
    bodies = list(map(chats.turn, histories))
    small, before = await filled(8, model, bodies), resident_bytes()
    large = await filled(1000, model, bodies)
    per_block = (resident_bytes() - before) / sum(len(large.index[each]) for each in large.endpoints)

    samples = {small: [], large: []}
    for number in range(SAMPLES):
        history = histories[number % CHATS]
        for bench, into in samples.items():
            request, began = Request(CHAT, chats.turn(history)), time.perf_counter()
            job = await bench.picker.prepare(request)
            read = time.perf_counter()
            pick = bench.picker.schedule(job)
            bench.picker.release(pick, Outcome.ABORTED)
            into.append((time.perf_counter() - began, time.perf_counter() - read, pick.route.cached_tokens))
    (*few, few_hits), (*many, hits) = (map(statistics.median, zip(*each, strict=True)) for each in samples.values())
    assert min(few_hits, hits) > 7000
    names = ("Whole pick", "Without tokenizing")
    rows = [
        [name, f"{a * 1e6:.0f}", f"{b * 1e6:.0f}", f"{b / a:.2f}x"] for name, a, b in zip(names, few, many, strict=True)
    ]
    show(
        f"A warm 8k turn in process, in µs, on {machine()}", ["Stage", "8 endpoints", "1,000 endpoints", "Ratio"], rows
    )
    print(f"\nResident memory for each of the ten million blocks: {per_block:.0f} bytes")


if __name__ == "__main__":
    asyncio.run(main())
    request_cost.main()
