"""HTTP calls to the engines."""

import contextlib
import ssl
from typing import Any

import aiohttp
import msgspec

from extproc.settings import Settings, SettingsError
from extproc.settings.resources import read_file
from extproc.types import RANK_HEADER, Endpoint, EngineError

_MAX_GET_BYTES = 4 * 2**20
_MAX_POST_BYTES = 32 * 2**20  # The answer to a POST may hold a long prompt's token ids.
_TIMEOUT_SECONDS = 2.0


class EngineClient:
    """Sends the engines' API key with each call, and limits how long an answer may take and how large it may be."""

    def __init__(self, settings: Settings) -> None:
        self._api_key_file = settings.engine_api_key_file
        self._tls = _tls_context(settings)
        self._api_key = self._read_api_key()
        # vLLM closes an idle connection after five seconds. Closing it first avoids sending a request into that race.
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4))

    async def close(self) -> None:
        await self._session.close()

    def reload_api_key(self) -> None:
        # A Secret's file is briefly absent while it rotates, and the old key then stays in use.
        with contextlib.suppress(SettingsError):
            self._api_key = self._read_api_key()

    async def json(self, endpoint: Endpoint, path: str, body: bytes | None = None) -> Any:
        try:
            return msgspec.json.decode(await self.fetch(endpoint, path, body))
        except (ValueError, RecursionError) as error:
            raise EngineError(f"{path} did not answer with JSON", 200) from error

    async def fetch(
        self,
        endpoint: Endpoint,
        path: str,
        body: bytes | None = None,
        seconds: float = _TIMEOUT_SECONDS,
        authorization: str | None = None,
    ) -> bytes:
        """GET the path, or POST if there is a body. Raises EngineError unless the answer is 200.

        `authorization` is a client's header, which may be empty. It is sent in place of our own key.
        """
        headers = {"accept-encoding": "identity", "content-type": "application/json"}
        if authorization is None and self._api_key:
            authorization = f"Bearer {self._api_key}"
        if authorization:
            headers["authorization"] = authorization
        if body is not None and endpoint.header_rank is not None:
            headers[RANK_HEADER] = str(endpoint.header_rank)
        spec = endpoint.spec
        max_bytes = _MAX_GET_BYTES if body is None else _MAX_POST_BYTES
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                f"{'https' if spec.tls else 'http'}://{endpoint.address}{path}",
                ssl=self._tls,
                server_hostname=spec.server_name if spec.tls else None,
                data=body,
                headers=headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(seconds),
            ) as response:
                reply = bytearray()
                async for chunk in response.content.iter_any():
                    reply += chunk
                    if len(reply) > max_bytes:
                        raise EngineError(f"{path} answered with too much", response.status)
        except aiohttp.ClientConnectorCertificateError as error:
            reason = getattr(error.certificate_error, "verify_message", "unknown")
            raise EngineError(f"{path} has a TLS certificate that we do not trust ({reason})") from error
        except (aiohttp.ClientError, TimeoutError) as error:
            refused = isinstance(getattr(error, "os_error", None), ConnectionRefusedError)
            raise EngineError(f"{path} did not answer ({type(error).__name__})", refused=refused) from error
        if response.status != 200:
            raise EngineError(f"{path} answered {response.status}", response.status)
        return bytes(reply)

    def _read_api_key(self) -> str | None:
        if not self._api_key_file:
            return None
        key = read_file("--engine-api-key-file", self._api_key_file).strip()
        if not (key.isascii() and key.isprintable()):
            raise SettingsError(f"--engine-api-key-file {self._api_key_file} must hold one line: the key")
        return key


def _tls_context(settings: Settings) -> ssl.SSLContext:
    path = settings.engine_ca_file
    try:
        context = ssl.create_default_context(cafile=path)
    except ssl.SSLError as error:
        raise SettingsError(f"--engine-ca-file {path} holds no certificate in PEM format") from error
    except OSError as error:
        raise SettingsError(f"cannot read --engine-ca-file {path}: {error.strerror}") from error
    context.check_hostname = settings.checks_engine_names
    if not settings.engine_tls_verify:
        context.verify_mode = ssl.CERT_NONE
    return context
