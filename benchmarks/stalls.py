"""The longest that one input at its limit delays short requests on the same replica."""

import asyncio
import json
import time

import uvloop

from benchmarks.common import machine, show
from benchmarks.testbed import TOKENIZER, Way
from extproc.index.decoding import MAX_BATCH_BYTES, MAX_BATCH_RUNS
from extproc.prompts.errors import MAX_JSON_VALUES, MAX_TOKENS
from tests.support.command import serve
from tests.support.fleets import payload, removed, stored
from tests.support.rig import CHAT, COMPLETIONS, Rig, chat, completion
from tests.support.scripted import ScriptedEngine

SECONDS = 6  # Long enough for the replica to finish with each input.
_PAGE_BYTES = 4 * 2**20 - 2**10


def messages() -> dict[str, bytes]:
    hashes, arrays = list(range(1, 2**17 + 1)), [[]] * (MAX_BATCH_BYTES - 1000)
    return {
        "8 million empty events": payload(*arrays),
        "8 million empty arrays in one event": payload(stored([1] * 16, extra_keys=[arrays])),
        "131,072 blocks in one event": payload(stored(list(range(1024)) * 2048, hashes)),
        "Their removal, an event each": payload(*(removed([each]) for each in hashes)),
        "131,072 chained events": payload(*(["BlockStored", [n], n - 1 or None, [5] * 16, 16] for n in hashes)),
        "16,384 separate events": payload(*(stored([each] * 16, [-each]) for each in hashes[:MAX_BATCH_RUNS])),
        "2 million token pairs": payload(*[stored([[1, 2]] * 2**17, hashes[: 2**13])] * 16),
    }


def pages() -> dict[str, str]:
    lines = {
        "samples": "vllm:num_requests_running 1\n",
        "labels": "vllm:engine_sleep_state{" + 'a="",' * 3000 + "} 1\n",
    }
    return {f"A metrics page of 4 MiB of {name}": line * (_PAGE_BYTES // len(line)) for name, line in lines.items()}


def bodies() -> dict[str, tuple[str, bytes]]:
    arrays = [[]] * (MAX_JSON_VALUES // 2 - 100)
    return {
        name: (path, json.dumps(body, separators=(",", ":")).encode())
        for name, (path, body) in {
            "A body with a million empty arrays": (COMPLETIONS, completion("a", x=arrays)),
            "2 million token ids": (COMPLETIONS, completion([7] * (MAX_TOKENS - 100))),
            "A prompt of 60 MB": (COMPLETIONS, completion("a " * 30_000_000)),
            "A chat of 100,000 messages": (CHAT, chat(*["a"] * 100_000)),
        }.items()
    }


async def slowest(way: Way, cause) -> str:
    sending, longest, end = asyncio.ensure_future(cause), 0.0, time.monotonic() + SECONDS
    while not sending.done() or time.monotonic() < end:
        longest = max(longest, (await way.timed(b'{"prompt": "A short prompt."}', COMPLETIONS))[0])
        await asyncio.sleep(0.005)
    await sending
    return f"{longest:.0f}"


async def main() -> None:
    async with Rig(TOKENIZER) as rig:
        engine = await rig.enter_async_context(ScriptedEngine())  # It parses no body, so only the picker delays.
        picker = await serve(rig, f"--endpoint={engine.spec()}", f"--tokenizer={TOKENIZER}", quiet=True)
        way = Way(await rig.front(picker), [])
        await engine.subscribed()
        await slowest(way, asyncio.sleep(0))
        rows = [["Nothing", await slowest(way, asyncio.sleep(0))]]
        for name, message in messages().items():
            assert len(message) <= MAX_BATCH_BYTES, name
            rows.append([name, await slowest(way, engine.send(message))])
        for name, engine.page in pages().items():
            rows.append([name, await slowest(way, asyncio.sleep(0))])
        engine.page = ""
        for name, (path, body) in bodies().items():
            rows.append([name, await slowest(way, way.client.send(path, body))])
    show(f"The slowest short request through Envoy, on {machine()}", ["Beside", "ms"], rows)


if __name__ == "__main__":
    uvloop.run(main())
