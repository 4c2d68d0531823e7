"""The stored responses of OpenAI's Responses API, for requests whose input is text or plain messages."""

import json
import time
import uuid

from extproc.sim.chat import Json
from extproc.sim.scheduler import Job


class ResponseStore:
    """As in vLLM, a response exists only on the engine that made it, and its id is the request's `request_id`."""

    def __init__(self) -> None:
        self.responses: dict[str, Json] = {}
        self._messages: dict[str, list[Json]] = {}

    def messages(self, body: Json) -> list[Json]:
        """The chat that a request stands for."""
        given = body["input"]
        new = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return [*self._messages.get(body.get("previous_response_id") or "", ()), *new]

    def finish(self, body: Json, job: Job, text: str) -> Json:
        response_id = body.get("request_id") or f"resp_{uuid.uuid4().hex[:16]}"
        content = [{"type": "output_text", "text": text, "annotations": []}]
        message = {"id": "msg_1", "type": "message", "role": "assistant", "status": "completed", "content": content}
        usage = {"input_tokens": len(job.prompt), "input_tokens_details": {"cached_tokens": job.cached_tokens}}
        response = {
            "id": response_id,
            "created_at": int(time.time()),
            "metadata": body.get("metadata"),
            "model": body["model"],
            "object": "response",
            "output": [message],
            "previous_response_id": body.get("previous_response_id"),
            "status": "completed",
            "usage": usage | {"output_tokens": len(job.output)},
        }
        if body.get("store", True):
            self.responses[response_id] = response
            self._messages[response_id] = [*self.messages(body), {"role": "assistant", "content": text}]
        return response


def as_event_stream(response: Json) -> bytes:
    events = [
        {"type": "response.created", "response": response | {"status": "in_progress", "output": [], "usage": None}},
        {"type": "response.output_text.delta", "delta": response["output"][0]["content"][0]["text"]},
        {"type": "response.completed", "response": response},
    ]
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()
