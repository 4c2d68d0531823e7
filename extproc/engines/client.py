"""HTTP to the engines, with their API key, a deadline and a cap on what they may send back."""

from collections.abc import Callable
from typing import Any

import aiohttp
import msgspec

from extproc.types import Endpoint

_MAX_PAGE_BYTES, _MAX_IDS_BYTES = 4 * 2**20, 32 * 2**20
_TIMEOUT_SECONDS = 2.0


class EngineError(Exception):
    """`status` is the engine's answer, or None if there was none."""

    def __init__(self, message: str, status: int | None = None, refused: bool = False) -> None:
        super().__init__(message)
        self.status, self.refused = status, refused


class EngineClient:
    def __init__(self, api_key: Callable[[], str | None]) -> None:
        self._api_key = api_key
        # Idle connections are closed before vLLM closes them, at five seconds.
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4))

    async def close(self) -> None:
        await self._session.close()

    async def json(self, endpoint: Endpoint, path: str, body: bytes | None = None) -> Any:
        try:
            return msgspec.json.decode(await self.fetch(endpoint, path, body))
        except (ValueError, RecursionError) as error:
            raise EngineError(f"{path} did not answer with JSON", 200) from error

    async def fetch(
        self, endpoint: Endpoint, path: str, body: bytes | None = None, seconds: float = _TIMEOUT_SECONDS
    ) -> bytes:
        headers = {"accept-encoding": "identity", "content-type": "application/json"}
        if key := self._api_key():
            headers["authorization"] = f"Bearer {key}"
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                f"http://{endpoint.address}{path}",
                data=body,
                headers=headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(seconds),
            ) as response:
                reply = bytearray()
                async for chunk in response.content.iter_any():
                    reply += chunk
                    if len(reply) > (_MAX_PAGE_BYTES if body is None else _MAX_IDS_BYTES):
                        raise EngineError(f"{path} answered with too much", response.status)
        except (aiohttp.ClientError, TimeoutError) as error:
            refused = isinstance(getattr(error, "os_error", None), ConnectionRefusedError)
            raise EngineError(f"{path} did not answer ({type(error).__name__})", refused=refused) from error
        if response.status != 200:
            raise EngineError(f"{path} answered {response.status}", response.status)
        return bytes(reply)
