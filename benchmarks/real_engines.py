"""The same chats against running vLLM servers, through kvpick, vllm-router and Envoy's round robin.

Start the servers with KV events, --enable-prompt-tokens-details, and --enable-scale-out for vllm-router's sake.
"""

import argparse
import secrets
import statistics

import uvloop

from benchmarks.common import machine, show
from benchmarks.testbed import start_peer
from extproc.demo.chats import run_chats
from extproc.discovery.static import parse_endpoint
from extproc.gateway.envoy_config import round_robin_config
from extproc.types import join_address
from tests.support import free_port, until
from tests.support.command import serve
from tests.support.rig import Client, Rig


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("endpoints", nargs="+", metavar="HOST:PORT,events=PORT")
    for name, default in {"chats": 24, "turns": 5, "words": 1500, "at-once": 4, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args()
    try:
        addresses = [(member.host, member.port) for member in map(parse_endpoint, options.endpoints)]
    except ValueError as error:
        parser.error(str(error))
    async with Rig("") as rig:
        picker = await serve(rig, *(f"--endpoint={each}" for each in options.endpoints), quiet=True)

        async def known():
            return all(each["events_connected"] and each["models"] for each in (await picker.endpoints()).values())

        await until(known)
        model = (await Client(rig.session, join_address(*addresses[0])).send("/v1/models")).json["data"][0]["id"]
        block_size, port = (await picker.state())["endpoints"][0]["block_size"], free_port()
        fronts = {
            "kvpick": await rig.front(picker),
            "vllm-router": (await start_peer(rig, options.endpoints, model, block_size)).client,
            "round robin": await rig.envoy(round_robin_config("127.0.0.1", port, addresses), port),
        }
        results = {name: [] for name in fronts}
        for seed in range(options.rounds):
            for name, front in fronts.items():
                # Equal chats, under a first line of their own, so that no run finds another's in the caches.
                shape = options.chats, options.turns, options.at_once, options.words
                results[name].append(await run_chats(front.url, model, *shape, seed, opening=secrets.token_hex(4)))
    rows = []
    for name, runs in results.items():
        waits, rates = [each for run in runs for each in run.first_token_seconds], [run.hit_rate for run in runs]
        figures = statistics.fmean(waits), statistics.median(waits), statistics.quantiles(waits, n=10)[-1]
        rows.append(
            [
                name,
                f"{statistics.fmean(rates):.0%} ({min(rates):.0%}-{max(rates):.0%})",
                *(f"{each:.2f}" for each in figures),
            ]
        )
    header = ["Routing", "Hit rate, and its range", "First token, mean s", "Median", "p90"]
    show(f"{model} on {len(addresses)} engines, routed on {machine()}", header, rows)


if __name__ == "__main__":
    uvloop.run(main())
