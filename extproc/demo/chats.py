"""Sends multi-turn chats to any OpenAI-compatible URL, and measures cache hits and time to first token.

Every turn repeats the whole conversation so far. It is mostly a cache hit if it reaches the engine that served the
previous turn, and mostly a miss otherwise, so the hit rate shows how good the routing is.
"""

import asyncio
import json
import random
import statistics
import time
from dataclasses import dataclass, field

import aiohttp

from extproc.sim import sample_text


@dataclass
class Result:
    """The measurements of all requests. Token counts are the engines' own, and `mean` and `p90` are in seconds."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    first_token_seconds: list[float] = field(default_factory=list)

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens

    @property
    def mean(self) -> float:
        return statistics.fmean(self.first_token_seconds)

    @property
    def p90(self) -> float:
        return sorted(self.first_token_seconds)[int(0.9 * len(self.first_token_seconds))]


async def run_chats(
    url: str, model: str, chats: int, turns: int, at_once: int, words: int = 1500, seed: int = 0, opening: str = ""
) -> Result:
    """Send the chats' turns in random order, with `at_once` requests in flight. Raise if any request fails.

    All chats share one short system prompt, which starts with `opening`. A new `opening` avoids the blocks that an
    earlier call left in the engines' caches. Each chat's first turn is its own text of `words` words, and its later
    turns are short.
    """
    rng = random.Random(seed)
    result = Result()
    system = {"role": "system", "content": opening + sample_text(random.Random(0), words // 15)}
    waiting = [[system] for _ in range(chats)]

    async def send_turns(session: aiohttp.ClientSession) -> None:
        while waiting:
            messages = waiting.pop(rng.randrange(len(waiting)))
            is_first_turn = len(messages) == 1
            question = sample_text(rng, words if is_first_turn else words // 30)
            messages.append({"role": "user", "content": question})
            answer = await _stream_answer(session, model, messages, result)
            messages.append({"role": "assistant", "content": answer})
            turns_done = len(messages) // 2
            if turns_done < turns:
                waiting.append(messages)

    async with aiohttp.ClientSession(url, raise_for_status=True) as session, asyncio.TaskGroup() as group:
        for _ in range(at_once):
            group.create_task(send_turns(session))
    return result


async def _stream_answer(
    session: aiohttp.ClientSession, model: str, messages: list[dict[str, str]], result: Result
) -> str:
    """Send one turn, add its measurements to `result`, and return the answer's text."""
    body = {
        "model": model,
        "messages": messages,
        "max_tokens": 16,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    pieces: list[str] = []
    usage = None
    started = time.perf_counter()
    async with session.post("/v1/chat/completions", json=body) as response:
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            usage = chunk.get("usage") or usage
            for choice in chunk["choices"]:
                if not pieces:
                    result.first_token_seconds.append(time.perf_counter() - started)
                pieces.append(choice["delta"].get("content") or "")
    if usage is None:
        raise aiohttp.ClientPayloadError("the stream ended without reporting its usage")
    details = usage.get("prompt_tokens_details") or {}
    result.prompt_tokens += usage["prompt_tokens"]
    result.cached_tokens += details.get("cached_tokens", 0)
    return "".join(pieces)
