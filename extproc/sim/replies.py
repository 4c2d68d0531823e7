"""The JSON of vLLM's responses to chat and completion requests, both streamed and not."""

import time
import uuid

from extproc.sim.chat import Json
from extproc.sim.scheduler import Job


def request_id(chat: bool) -> str:
    prefix = "chatcmpl" if chat else "cmpl"
    return f"{prefix}-{uuid.uuid4().hex[:16]}"


class Reply:
    """Builds the response to one request, in which each job is one choice.

    With `return_token_ids`, vLLM puts the prompt's ids at the top level of a chat response, but inside each choice of a
    completion response. A stream carries them only once, at its start.
    """

    def __init__(
        self, chat: bool, model: str, jobs: list[Job], token_texts: dict[int, str], return_token_ids: bool
    ) -> None:
        self._chat = chat
        self._jobs = jobs
        self._token_texts = token_texts
        self._return_token_ids = return_token_ids
        self._common_fields = {"id": request_id(chat), "created": int(time.time()), "model": model}

    def whole(self) -> Json:
        """The body of a response that is not streamed."""
        choices = [self._choice(index, 0, len(job.output), streaming=False) for index, job in enumerate(self._jobs)]
        kind = "chat.completion" if self._chat else "text_completion"
        reply = {**self._common_fields, "object": kind, "choices": choices, "usage": self._usage()}
        if self._chat:
            reply |= self._prompt_ids(0)
        return reply

    def chunks(self, index: int, position: int) -> list[Json]:
        """The stream's chunks for one output token. A chat's first token follows a chunk that gives the role."""
        token_chunk = self._chunk([self._choice(index, position, position + 1, streaming=True)])
        if not self._chat or position > 0:
            return [token_chunk]
        role = {"index": 0, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk([role]) | self._prompt_ids(0), token_chunk]

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        return {**self._common_fields, "object": kind, "choices": choices}

    def _choice(self, index: int, start: int, stop: int, streaming: bool) -> Json:
        """The choice that holds the output tokens of one job from `start` up to `stop`."""
        output = self._jobs[index].output
        text = "".join(self._token_texts[token] for token in output[start:stop])
        choice: Json = {
            "index": index,
            "logprobs": None,
            "finish_reason": "length" if stop == len(output) else None,
            "token_ids": output[start:stop] if self._return_token_ids else None,
        }
        if self._chat and streaming:
            choice["delta"] = {"content": text}
        elif self._chat:
            choice["message"] = {"role": "assistant", "content": text}
        else:
            choice["text"] = text
            if start == 0:
                choice |= self._prompt_ids(index)
        return choice

    def _prompt_ids(self, index: int) -> Json:
        return {"prompt_token_ids": self._jobs[index].prompt if self._return_token_ids else None}

    def _usage(self) -> Json:
        prompt = sum(len(job.prompt) for job in self._jobs)
        output = sum(len(job.output) for job in self._jobs)
        return {
            "prompt_tokens": prompt,
            "total_tokens": prompt + output,
            "completion_tokens": output,
            "prompt_tokens_details": {"cached_tokens": sum(job.cached_tokens for job in self._jobs)},
        }
