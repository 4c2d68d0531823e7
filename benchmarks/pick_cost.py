"""CPU for one request behind a real Envoy, with TLS: the picker beside an ext-proc server that only echoes."""

import argparse
import asyncio
import contextlib
import io
import random
import statistics
from types import SimpleNamespace

import uvloop

from benchmarks.common import cpu_seconds, machine, real_text, show, start
from extproc.prompts.model import Model
from tests.support import free_port
from tests.support.command import serve
from tests.support.rig import CHAT, DUPLEX, Rig, chat, spec

AT_ONCE = 16


def conversations(model: Model, tokens: int) -> list[list[str]]:
    """Ten messages each, of different real text."""
    text = real_text()
    size = tokens * 100_000 // len(model.encoder.encode(text[:100_000])) // 10
    return [[text[(10 * n + turn) * size :][:size] for turn in range(10)] for n in range(AT_ONCE)]


async def measure(rig: Rig, tokens: int, slices: int) -> list[list[object]]:
    (engine,) = await rig.engines(1, num_blocks=40 * tokens // 16, max_model_len=2 * tokens)
    with contextlib.redirect_stdout(io.StringIO()):
        picker = await serve(rig, "--endpoint", spec(engine), "--tokenizer", rig.model)
        await picker.listening(engine)
    echo = SimpleNamespace(grpc_port=free_port())
    echo.process, _ = await start(rig, "benchmarks.echo", echo.grpc_port, engine.address)
    chats, rng = conversations(Model(rig.model), tokens), random.Random(0)

    async def turns(front, count):
        async def user(messages):
            for _ in range(count):
                reply = await front.send(CHAT, chat(*messages, f"And part {rng.random()}? " * 8, max_tokens=1))
                assert reply.status == 200, reply.body
            return reply.json["usage"]["prompt_tokens"]

        return statistics.mean(await asyncio.gather(*map(user, chats)))

    variants = [
        (server, mode, await rig.front(server, response=mode), [])
        for mode in (DUPLEX, "NONE")
        for server in (echo, picker)
    ]
    for _, _, front, _ in variants:
        length = await turns(front, 1)
    for _ in range(slices):
        for server, _, front, samples in rng.sample(variants, len(variants)):
            before = cpu_seconds(server.process.pid)
            await turns(front, 4)
            samples.append((cpu_seconds(server.process.pid) - before) / (4 * AT_ONCE) * 1000)
    assert await picker.metric("kvpick_fallbacks_total") == 0
    assert await picker.metric("kvpick_predicted_cached") > 0.9 * await picker.metric("kvpick_prompt_tokens_total")
    medians = [statistics.median(samples) for *_, samples in variants]
    return [
        [f"{length:,.0f}", name, f"{floor:.2f}", f"{ours:.2f}", f"{ours / floor:.2f}x"]
        for name, floor, ours in zip(("full duplex", "off"), medians[::2], medians[1::2], strict=True)
    ]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--slices", type=int, default=7)
    options = parser.parse_args()
    async with Rig(options.tokenizer) as rig:
        rows = await measure(rig, options.tokens, options.slices)
    header = ["Prompt tokens", "Response bodies", "Echo, ms", "kvpick, ms", "Ratio"]
    show(f"CPU for a warm chat turn, on {machine()}", header, rows)


if __name__ == "__main__":
    uvloop.run(main())
