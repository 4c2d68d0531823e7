"""Multi-turn chats against any OpenAI-compatible address, measuring cache hits and time to first token."""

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
    """Each chat opens with a document of its own, of `words` words. Raises if any request fails."""
    rng, result = random.Random(seed), Result()
    system = {"role": "system", "content": opening + sample_text(random.Random(0), words // 15)}
    waiting = [[system] for _ in range(chats)]

    async def user(session: aiohttp.ClientSession) -> None:
        while waiting:
            messages = waiting.pop(rng.randrange(len(waiting)))
            messages.append({"role": "user", "content": sample_text(rng, words if len(messages) == 1 else words // 30)})
            messages.append({"role": "assistant", "content": await _ask(session, model, messages, result)})
            if len(messages) < 2 * turns:
                waiting.append(messages)

    async with aiohttp.ClientSession(url, raise_for_status=True) as session, asyncio.TaskGroup() as users:
        for _ in range(at_once):
            users.create_task(user(session))
    return result


async def _ask(session: aiohttp.ClientSession, model: str, messages: list[dict[str, str]], result: Result) -> str:
    body = {"model": model, "messages": messages, "max_tokens": 16, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    began, pieces, usage = time.perf_counter(), list[str](), None
    async with session.post("/v1/chat/completions", json=body) as response:
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line[6:])
            usage = chunk.get("usage") or usage
            for choice in chunk["choices"]:
                if not pieces:
                    result.first_token_seconds.append(time.perf_counter() - began)
                pieces.append(choice["delta"].get("content") or "")
    if usage is None:
        raise aiohttp.ClientPayloadError("the stream ended before its usage")
    result.prompt_tokens += usage["prompt_tokens"]
    result.cached_tokens += (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return "".join(pieces)
