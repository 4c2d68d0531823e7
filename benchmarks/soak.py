"""Many requests through Envoy and two replicas, while a third of the clients cancel, engines restart and Redis pauses.

With --workers, workers are killed as well. It fails if a response is wrong, a request fails on an engine and a worker
that were up, load is left behind, or memory grows.
"""

import argparse
import asyncio
import json
import math
import os
import random
import signal
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.common import machine, resident_bytes, show
from extproc.scheduling.journal import MAX_RECORDS
from extproc.sim import sample_text, write_demo_model
from extproc.sim.model import load_model
from tests.support import until
from tests.support.command import serve, worker_pids
from tests.support.redis import start_redis
from tests.support.rig import CHAT, COMPLETIONS, Rig, chat, completion, spec

CLIENTS, OUTPUT_TOKENS, TROUBLE_SECONDS = 24, 4, 6
GROWTH = 1.02
# A replica's memory grows until its journal is full. With this many requests, that is over in the run's third tenth.
REQUESTS = 10 * MAX_RECORDS


class Soak:
    def __init__(self, model: str, engines: list, front, requests: int) -> None:
        self._engines = engines
        self._model, self._front, self._rng, self.left = load_model(model), front, random.Random(0), requests
        self._openings = [sample_text(self._rng, 60) for _ in range(200)]
        self.down: dict[str, float] = {}  # Until when each engine was last down.
        self.worker_killed_at = -math.inf
        self.counts: Counter[str] = Counter()

    async def client(self) -> None:
        while self.left > 0:
            self.left -= 1
            self.counts[await self._request(cancel=self.left % 3 == 0)] += 1

    async def _request(self, cancel: bool) -> str:
        rng, began, report, tag = self._rng, time.monotonic(), "", str(self.left)
        text, options = (
            f"{rng.choice(self._openings)} {sample_text(rng, 12)}",
            {"stream": True, "max_tokens": OUTPUT_TOKENS},
        )
        path, body = (CHAT, chat(text, **options)) if rng.random() < 0.5 else (COMPLETIONS, completion(text, **options))
        # Some leave before there is an answer, and the rest in the middle of one.
        patience = rng.uniform(0, 0.03) if cancel and rng.random() < 0.5 else 60
        try:
            async with asyncio.timeout(patience), self._front.open(path, body, headers={"x-soak": tag}) as response:
                report = response.headers.get("x-kvpick", "")
                if response.status != 200:
                    raise aiohttp.ClientError(response.status, await response.text())
                if cancel:
                    await response.content.readline()
                    response.close()
                    return "cancelled"
                raw = await response.read()
                if not raw.endswith(b"[DONE]\n\n") and began <= self.worker_killed_at:
                    return "failed on a killed worker"
                return "correct" if self._correct(body, raw) else "CORRUPTED"
        except TimeoutError:
            return "cancelled" if patience < 60 else "TIMED OUT"
        except aiohttp.ClientError as error:
            if began <= self.worker_killed_at:
                return "failed on a killed worker"
            # When an engine dies while its headers are with the picker, Envoy's own answer does not name it.
            reached = (e.address for e in self._engines if any(r.headers.get("x-soak") == tag for r in e.requests))
            endpoint = report.partition(";")[0].removeprefix("endpoint=") or next(reached, None)
            if (since := began - self.down.get(endpoint, -math.inf)) <= 0:
                return "failed on a killed engine"
            print(f"{error}, from {report!r}, begun {since:.3f} s after that engine was last down", flush=True)
            return "FAILED"

    def _correct(self, body: dict, raw: bytes) -> bool:
        model = self._model
        ids = model.chat_ids(body, None, 2**15) if "messages" in body else model.encode(body["prompt"], True)
        *events, last = [line.removeprefix(b"data: ") for line in raw.split(b"\n\n") if line]
        choices = [choice for event in events for choice in json.loads(event)["choices"]]
        said = "".join(each.get("text") or each.get("delta", {}).get("content") or "" for each in choices)
        return last == b"[DONE]" and said == "".join(map(model.answer_texts.get, model.answer(ids, OUTPUT_TOKENS)))

    async def kill_workers(self, replicas: list) -> None:
        """The first worker of each replica is spared, so that one lives long enough to show a leak."""
        while self.left > 0:
            await asyncio.sleep(2 * TROUBLE_SECONDS)
            replica = self._rng.choice(replicas)
            if others := worker_pids(replica)[1:]:
                self.worker_killed_at = math.inf
                os.kill(victim := self._rng.choice(others), signal.SIGKILL)
                await until(lambda replica=replica, victim=victim: victim not in worker_pids(replica))
                await asyncio.sleep(0.1)  # Envoy takes a moment to see that the connection has closed.
                self.worker_killed_at = time.monotonic()
                self.counts["workers killed"] += 1

    async def trouble(self, redis) -> None:
        while self.left > 0:
            await asyncio.sleep(TROUBLE_SECONDS)
            engine = self._rng.choice(self._engines)
            self.down[engine.address] = math.inf
            await engine.stop()
            await asyncio.sleep(0.5)
            await engine.start()
            self.down[engine.address] = time.monotonic()
            self.counts["engine restarts"] += 1
            if self.counts["engine restarts"] % 2:
                await redis.pause()
                await asyncio.sleep(TROUBLE_SECONDS)
                await redis.resume()
                self.counts["Redis pauses"] += 1


async def run(folder: str, requests: int, workers: int) -> list[str]:
    """Returns what went wrong."""
    async with Rig(str(write_demo_model(Path(folder))), workers) as rig:
        engines, redis = await rig.engines(4, seconds_per_output_token=0.002), await start_redis(rig, folder)
        flags = [*(f"--endpoint={spec(engine)}" for engine in engines), f"--tokenizer={rig.model}", "--debug-header"]
        replicas = [await serve(rig, *flags, env=redis.env, quiet=True) for _ in range(2)]
        for replica in replicas:
            await replica.listening(*engines)
        soak, began = Soak(rig.model, engines, await rig.front(*replicas), requests), time.monotonic()
        tenths = [[] for _ in range(10)]
        weighed = {}
        for number, replica in enumerate(replicas, 1):
            weighed[f"Replica {number}"] = replica.process.pid
            if workers:
                weighed[f"A worker of replica {number}"] = worker_pids(replica)[0]

        async def weigh() -> None:
            while soak.left > 0:
                tenths[9 - (soak.left - 1) * 10 // requests].append([resident_bytes(pid) for pid in weighed.values()])
                await asyncio.sleep(0.02)

        await asyncio.gather(
            weigh(), soak.trouble(redis), soak.kill_workers(replicas), *(soak.client() for _ in range(CLIENTS))
        )
        for replica in replicas:
            await replica.settled()
        problems = [name for name in soak.counts if name.isupper()]
        problems += [line for replica in replicas for line in replica.log if '"level": "error"' in line]

    show(
        f"{requests:,} requests in {time.monotonic() - began:.0f} s, on {machine()}",
        ["", "Count"],
        sorted(soak.counts.items()),
    )
    memory = list(
        zip(*([statistics.median(each) / 2**20 for each in zip(*tenth, strict=True)] for tenth in tenths), strict=True)
    )
    rows = [[name, *(f"{each:.1f}" for each in series)] for name, series in zip(weighed, memory, strict=True)]
    show("Resident MiB in each tenth of the run", ["Process", *range(1, 11)], rows)
    return problems + ["memory grew after warm-up" for series in memory if series[-1] > GROWTH * series[2]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    count_help = "default: %(default)s; with fewer, the warm-up may count as growth"
    parser.add_argument("--requests", type=int, default=REQUESTS, help=count_help)
    parser.add_argument("--workers", type=int, default=0, help="in each replica; with 2 or more, some are killed")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        raise SystemExit("\n".join(uvloop.run(run(temporary, options.requests, options.workers))) or 0)
