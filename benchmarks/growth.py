"""Time and peak memory for inputs of a usual size and of ten times that. Linear growth is a ratio of ten or less."""

import asyncio
import json
import time
import tracemalloc

from benchmarks.common import machine, show
from benchmarks.publisher import Traffic
from benchmarks.testbed import TOKENIZER, Chats
from extproc.engines import gauges
from extproc.index.decoding import decode
from extproc.tokenization.files import load_tokenizer
from extproc.types import Outcome, Request
from tests.support import RECORDINGS
from tests.support.fleets import Bench, ids
from tests.support.rig import CHAT, COMPLETIONS, chat, completion


async def measure(make, work, scale: int) -> tuple[float, int]:
    """Memory is what Python and numpy allocate, so it leaves out the tokenizer's own."""
    seconds = []
    for given in [make(scale) for _ in range(9)]:
        began = time.process_time()
        await work(given)
        seconds.append(time.process_time() - began)
    given = make(scale)
    tracemalloc.start()
    await work(given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds), peak


async def main() -> None:
    bench, chats, traffic = Bench(8, load_tokenizer(TOKENIZER)), Chats(), Traffic(0)

    async def pick(body: bytes) -> None:
        picked = await bench.send(Request(CHAT if b'"messages"' in body else COMPLETIONS, body))
        picked.finish(Outcome.ABORTED)
        assert picked.route.token_source in ("local", "given")

    async def apply(payload: bytes) -> None:
        bench.caches.apply(bench.endpoints[0], decode(payload).events)

    async def scrape(page: str) -> None:
        gauges.parse(page)

    def encoded(body: dict) -> bytes:
        return json.dumps(body).encode()

    for payload in traffic.filled():  # Or a table that happens to double would count against one batch.
        await apply(payload)
    inputs = {
        "A cold chat of 8k tokens": (lambda n: chats.turn(chats.history(8192 * n)), pick),
        "A chat of 100 messages": (lambda n: encoded(chat(*chats.history(300) * 10 * n)), pick),
        "8k token ids": (lambda n: encoded(completion(ids(8192 * n))), pick),
        "A batch of 100 prompts": (lambda n: encoded(completion(chats.history(400) * 10 * n)), pick),
        "An event batch of 128 blocks": (lambda n: traffic.prefill(128 * n), apply),
        "A metrics page of 70 KB": (lambda n: (RECORDINGS / "metrics.txt").read_text() * n, scrape),
    }
    rows = []
    for name, (make, work) in inputs.items():
        (seconds, size), (more_seconds, more_size) = [await measure(make, work, scale) for scale in (1, 10)]
        rows.append(
            [
                name,
                f"{seconds * 1000:.2f}",
                f"{more_seconds / seconds:.1f}x",
                f"{size / 1024:,.0f}",
                f"{more_size / size:.1f}x",
            ]
        )
    show(f"Growth, on {machine()}", ["Input", "CPU, ms", "At ten times", "Peak KiB", "At ten times"], rows)


if __name__ == "__main__":
    asyncio.run(main())
