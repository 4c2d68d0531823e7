"""What a router adds to a request's time and CPU: kvpick behind Envoy, beside vllm-router and a server that echoes."""

import statistics

import uvloop

from benchmarks.common import machine, pyplot, show
from benchmarks.testbed import TOKENIZER, Chats, Testbed, Way, start_peer

SAMPLES = {1024: 120, 8192: 80, 32768: 40, 131072: 20}
_SETTLING_TURNS = 3


async def measure(bed: Testbed, ways: dict[str, Way], chats: Chats, tokens: int, warm: bool) -> list[dict[str, float]]:
    """The medians of what each way adds: in time, and in CPU."""
    history = chats.history(tokens)
    await bed.prepare(chats.turn(history), store=warm)
    samples = {way: [] for way in (bed.straight, *ways.values())}
    for number in range(-_SETTLING_TURNS, SAMPLES[tokens]):
        body = chats.turn(history if warm else chats.history(tokens))
        if not warm:
            await bed.prepare(body)
        for way in chats.rng.sample(list(samples), len(samples)):
            counted = Way(way.client, [*way.pids, bed.engine.pid])
            before, (milliseconds, reply) = counted.cpu(), await way.timed(body)
            if number >= 0:
                samples[way].append((milliseconds, (counted.cpu() - before) * 1000, reply.json["holds"]))
    for name in ways.keys() - {"echo"} if warm else ():
        hits = statistics.fmean(holds for *_, holds in samples[ways[name]])
        assert hits > 0.8, f"{name} followed the cache for only {hits:.0%} of the turns"

    def median(way: Way, column: int) -> float:
        return statistics.median(sample[column] for sample in samples[way])

    return [{name: median(way, at) - median(bed.straight, at) for name, way in ways.items()} for at in (0, 1)]


async def main() -> None:
    plot, chats = pyplot(__doc__), Chats()
    async with Testbed(TOKENIZER) as bed:
        picker = await bed.kvpick()
        ways = {
            "echo": await bed.behind_envoy(await bed.echo()),
            "kvpick": await bed.behind_envoy(picker),
            "vllm-router": await start_peer(bed, bed.specs[:2]),
            "vllm-router, tokenizing free": await start_peer(bed, bed.specs[2:]),
        }
        results = {
            (tokens, warm): await measure(bed, ways, chats, tokens, warm)
            for warm in (True, False)
            for tokens in SAMPLES
        }
        assert await picker.metric('kvpick_requests_total{token_source="local"}') == await picker.metric(
            "kvpick_requests_total"
        )
    for column, title in enumerate(("Added median latency", "Added CPU, with Envoy's and the engine's")):
        rows = []
        for (tokens, warm), result in results.items():
            added = result[column]
            cells = [f"{each:.1f}" for each in added.values()]
            name = f"{tokens // 1024}k {'warm' if warm else 'cold'}"
            rows.append([name, *cells, f"{added['kvpick'] / added['vllm-router']:.2f}x"])
        show(f"{title}, in ms, on {machine()}", ["Turn", *ways, "kvpick / vllm-router"], rows)
    if plot:
        with plot("latency.svg", columns=2) as panels:
            for panel, warm in zip(panels, (True, False), strict=True):
                for name in ways:
                    panel.loglog(list(SAMPLES), [results[size, warm][0][name] for size in SAMPLES], "o-", label=name)
                panel.set(title="Warm turn" if warm else "Cold prompt", xlabel="Prompt tokens")
            panels[0].set(ylabel="Added median latency, ms")
            panels[0].legend()


if __name__ == "__main__":
    uvloop.run(main())
