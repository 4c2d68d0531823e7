"""What six pools cost in one replica: memory beside six replicas, and the CPU of a pick beside a single pool's."""

import argparse
import asyncio
import json
import random
import statistics

import uvloop

from benchmarks.common import cpu_seconds, machine, resident_bytes, show
from tests.support import SMOL, until
from tests.support.command import serve
from tests.support.rig import CHAT, Rig, chat, spec, text

# The last two pools run the first two models again.
MODELS = [
    "HuggingFaceTB/SmolLM3-3B",
    SMOL,
    "ibm-granite/granite-4.0-350m",
    "allenai/OLMo-2-0425-1B-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    SMOL,
]
AT_ONCE, TURNS = 16, 6


async def loaded(picker, engines) -> None:
    async def has_tokenizer():
        return [model["tokenizer"] for model in (await picker.state())["models"]] == [engines[0].config.model]

    await picker.listening(*engines)
    await until(has_tokenizer, 120)


async def cpu_of_a_turn(picker, front, bodies: list[bytes]) -> float:
    """The engines answer a path that they do not know at once, and the picker reads it as a chat."""

    async def user(body: bytes) -> None:
        for _ in range(TURNS):
            assert (await front.send(f"/unknown{CHAT}", body)).status == 200

    before = cpu_seconds(picker.process.pid)
    await asyncio.gather(*map(user, bodies))
    return (cpu_seconds(picker.process.pid) - before) / len(bodies) / TURNS


async def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    async with Rig("") as rig:
        pools = {f"pool-{number}": await rig.engines(2, model=model) for number, model in enumerate(MODELS)}
        flags = [f"--endpoint={spec(engine)},pool={name}" for name, engines in pools.items() for engine in engines]
        together = await serve(rig, *flags, *(f"--pool={name}=0" for name in pools), quiet=True)
        apart = []
        for name, engines in pools.items():
            apart.append(await serve(rig, *(f"--endpoint={spec(engine)}" for engine in engines), quiet=True))
            await loaded(apart[-1], engines)
            await loaded(together.of(name), engines)
        memory = [sum(resident_bytes(each.process.pid) for each in side) / 2**20 for side in (apart, [together])]

        pickers = [apart[0], together.of("pool-0")]
        ways = [(picker, await rig.front(picker)) for picker in pickers]
        bodies = [json.dumps(chat(text(6000))).encode() for _ in range(AT_ONCE)]
        samples: list[list[float]] = [[], []]
        for _ in range(20):
            for number in random.sample(range(2), 2):
                samples[number].append(await cpu_of_a_turn(*ways[number], bodies))
        for picker in pickers:
            assert await picker.metric("kvpick_fallbacks_total") == 0
    cpu = [statistics.median(each[1:]) * 1e6 for each in samples]
    measures = {"Resident memory, MiB": memory, "CPU for a warm turn, µs": cpu}
    rows = [[name, f"{old:,.0f}", f"{new:,.0f}", f"{new / old:.2f}"] for name, (old, new) in measures.items()]
    show(f"Six pools, on {machine()}", ["Measure", "A replica for each pool", "One replica", "Ratio"], rows)


if __name__ == "__main__":
    uvloop.run(main())
