"""The JSON shapes of vLLM's answers to chat and completion requests, whole and streamed."""

import time
import uuid

from extproc.sim.chat import Json
from extproc.sim.scheduler import Job

VERSION = "0.32.0"


def request_id(chat: bool) -> str:
    return f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex[:16]}"


class Reply:
    def __init__(self, chat: bool, model: str, jobs: list[Job], texts: dict[int, str], with_ids: bool) -> None:
        self._chat, self._jobs, self._texts, self._with_ids = chat, jobs, texts, with_ids
        self._head = {"id": request_id(chat), "created": int(time.time()), "model": model}

    def whole(self) -> Json:
        choices = [self._choice(index, 0, len(job.output), "message") for index, job in enumerate(self._jobs)]
        kind = "chat.completion" if self._chat else "text_completion"
        reply = {**self._head, "object": kind, "choices": choices, "usage": self._usage()}
        return reply | self._prompt_ids(0) if self._chat else reply

    def chunks(self, index: int, position: int) -> list[Json]:
        """What a stream carries for one output token."""
        chunks = [self._chunk([self._choice(index, position, position + 1, "delta")])]
        if self._chat and position == 0:
            role = {"index": 0, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
            chunks.insert(0, self._chunk([role]) | self._prompt_ids(0))
        return chunks

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        return {
            **self._head,
            "object": "chat.completion.chunk" if self._chat else "text_completion",
            "choices": choices,
        }

    def _choice(self, index: int, start: int, stop: int, key: str) -> Json:
        output = self._jobs[index].output
        text = "".join(self._texts[token] for token in output[start:stop])
        choice = {
            "index": index,
            "logprobs": None,
            "finish_reason": "length" if stop == len(output) else None,
            "token_ids": output[start:stop] if self._with_ids else None,
        }
        if not self._chat:
            return choice | {"text": text} | (self._prompt_ids(index) if start == 0 else {})
        return choice | {key: {"content": text} if key == "delta" else {"role": "assistant", "content": text}}

    def _prompt_ids(self, index: int) -> Json:
        return {"prompt_token_ids": self._jobs[index].prompt if self._with_ids else None}

    def _usage(self) -> Json:
        prompt = sum(len(job.prompt) for job in self._jobs)
        output = sum(len(job.output) for job in self._jobs)
        return {
            "prompt_tokens": prompt,
            "total_tokens": prompt + output,
            "completion_tokens": output,
            "prompt_tokens_details": {"cached_tokens": sum(job.cached_tokens for job in self._jobs)},
        }
