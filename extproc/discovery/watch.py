"""kopf, embedded: it watches, and passes each event to the picker's loop.

It runs on a thread and a loop of its own. On the main one it would take over SIGTERM, and cancel every other task
when it stops. Only event handlers are used, the one kind for which kopf writes nothing and adds no finalizer.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import kopf
import structlog

from extproc.discovery.api import Api, Json, Kind

log = structlog.get_logger()


class Watch:
    def __init__(self, api: Api, kinds: Sequence[Kind], on_event: Callable[[Kind, Json, bool], None]) -> None:
        """`on_event` gets the kind, the object and whether it was deleted, on the caller's loop."""
        self.kinds = tuple(kinds)
        self._api, self._on_event = api, on_event
        self._loop = asyncio.get_running_loop()
        self._stop = threading.Event()
        logging.getLogger("kopf").setLevel(logging.CRITICAL)  # It logs every retry. The checks say it once.
        self._thread = threading.Thread(target=self._run, name="kopf", daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        self._stop.set()

    def _run(self) -> None:
        registry = kopf.OperatorRegistry()
        kopf.on.login(registry=registry)(self._log_in)
        for kind in self.kinds:
            kopf.on.event(kind.group, kind.version, kind.plural, id=str(kind), param=kind, registry=registry)(
                self._pass
            )
        settings = kopf.OperatorSettings()
        settings.posting.enabled = False
        settings.scanning.disabled = True  # It would need permission to watch CRDs and namespaces.
        settings.process.ultimate_exiting_timeout = None  # Or kopf kills the process some time after it fails.
        settings.watching.server_timeout, settings.watching.client_timeout = 60, 70
        settings.watching.connect_timeout = settings.networking.connect_timeout = 10
        settings.watching.reconnect_backoff = 0.5
        settings.networking.error_backoffs = (1, 2, 3)
        operator = kopf.operator(
            registry=registry,
            settings=settings,
            standalone=True,
            namespaces=[self._api.namespace],
            stop_flag=self._stop,
        )
        try:
            asyncio.run(operator)
        except Exception as error:
            log.warning("the watch ended and will start again", cause=type(error).__name__)

    async def _log_in(self, **_: Any) -> kopf.ConnectionInfo:
        """kopf asks again when a token has expired, and the client has by then read the new one."""
        given = self._api.configuration
        header = given.auth_settings().get("BearerToken", {}).get("value") or ""
        return kopf.ConnectionInfo(
            server=given.host,
            ca_path=given.ssl_ca_cert,
            insecure=not given.verify_ssl,
            token=header.rpartition(" ")[2] or None,
            certificate_path=given.cert_file,
            private_key_path=given.key_file,
        )

    async def _pass(self, *, event: Any, param: Any = None, **_: Any) -> None:
        if not self._stop.is_set():
            self._loop.call_soon_threadsafe(self._on_event, param, event["object"], event["type"] == "DELETED")
