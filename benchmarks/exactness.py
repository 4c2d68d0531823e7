"""Compares kvpick's prediction with the `cached_tokens` of running vLLM servers, one request at a time.

Start the servers afresh, with KV events and --enable-prompt-tokens-details. Small caches make them evict.
"""

import argparse
import asyncio
import random
from collections.abc import Iterator

import uvloop

from benchmarks.common import show
from extproc.discovery.static import parse_endpoint
from extproc.types import join_address
from tests.support import until
from tests.support.command import serve
from tests.support.rig import Client, Rig

SENTENCE = "the tide rose over a harbour wall while seven boats waited for morning and their crews mended old nets"
EVENT_SECONDS = 0.3  # A real engine does not say when it has published a request's last event.


def chats(count: int, rng: random.Random) -> Iterator[list[dict]]:
    """Ten chats about four documents. A turn may be sent again, or be replaced by another."""

    def text(least: int, most: int) -> str:
        return " ".join(rng.choices(SENTENCE.split(), k=rng.randint(least, most)))

    documents = [text(200, 600) for _ in range(4)]
    histories: list[list[dict]] = [[] for _ in range(10)]
    for _ in range(count):
        history = rng.choice(histories)
        chance = rng.random()
        if not history or len(history) > 10:
            history[:] = [{"role": "system", "content": rng.choice(documents)}]
            history.append({"role": "user", "content": text(5, 80)})
        elif chance < 0.2:
            history[-1] = {"role": "user", "content": text(5, 80)}
        elif chance < 0.9:
            history += [{"role": "assistant", "content": text(20, 120)}, {"role": "user", "content": text(5, 80)}]
        yield history


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("endpoints", nargs="+", metavar="HOST:PORT")
    parser.add_argument("--requests", type=int, default=120, help="default: %(default)s")
    options = parser.parse_args()
    first = parse_endpoint(options.endpoints[0])
    async with Rig("") as rig:
        picker = await serve(rig, "--debug-header", *(f"--endpoint={each}" for each in options.endpoints), quiet=True)

        async def connected():
            return all(row["events_connected"] and row["models"] for row in (await picker.state())["endpoints"])

        await until(connected)
        front = await rig.front(picker)
        listing = await Client(rig.session, join_address(first.host, first.port)).send("/v1/models")
        options_of_a_chat = {"model": listing.json["data"][0]["id"], "max_tokens": 8}
        pairs = []
        for messages in chats(options.requests, random.Random(0)):
            await asyncio.sleep(EVENT_SECONDS)
            answer = await front.send("/v1/chat/completions", {"messages": messages, **options_of_a_chat})
            fields = dict(field.split("=") for field in answer.headers["x-kvpick"].split("; "))
            details = answer.json["usage"]["prompt_tokens_details"] or {}
            pairs.append((int(fields["cached_tokens"]), details.get("cached_tokens", 0)))
        endpoints = (await picker.state())["endpoints"]

    counts = [len(pairs), sum(real > 0 for _, real in pairs), sum(predicted == real for predicted, real in pairs)]
    show("Predictions", ["Requests", "Of those, cache hits", "Predicted exactly"], [counts])
    rows = [[row["address"], row["rank"], row["blocks"], row["exact"], row["layout"]["groups"]] for row in endpoints]
    show("Endpoints", ["Address", "Rank", "Blocks", "Exact", "Cache groups"], rows)


if __name__ == "__main__":
    uvloop.run(main())
