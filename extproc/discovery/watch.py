"""Watches Kubernetes resources with an embedded kopf, and passes each event to the picker's event loop.

kopf runs in a thread with an event loop of its own. On the main loop it would take over SIGTERM, and would cancel every
other task when it stops. Only `kopf.on.event` handlers are used, because they are the one kind of handler for which
kopf writes nothing to the objects and adds no finalizer.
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
    """One run of kopf, which starts at construction. It never restarts itself: `Operator` replaces one that ended."""

    def __init__(self, api: Api, kinds: Sequence[Kind], on_event: Callable[[Kind, Json, bool], None]) -> None:
        """`on_event` is called on the caller's loop, with the kind, the object and whether it was deleted."""
        self.kinds = tuple(kinds)
        self._api = api
        self._on_event = on_event
        self._caller_loop = asyncio.get_running_loop()
        self._stop = threading.Event()
        # kopf would log every retry. The `membership` check reports the same problem once.
        logging.getLogger("kopf").setLevel(logging.CRITICAL)
        self._thread = threading.Thread(target=self._run, name="kopf", daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        """Ask kopf to stop, without waiting for it."""
        self._stop.set()

    def _run(self) -> None:
        registry = kopf.OperatorRegistry()
        kopf.on.login(registry=registry)(self._log_in)
        for kind in self.kinds:
            register = kopf.on.event(kind.group, kind.version, kind.plural, id=str(kind), param=kind, registry=registry)
            register(self._forward_event)
        operator = kopf.operator(
            registry=registry,
            settings=_kopf_settings(),
            standalone=True,
            namespaces=[self._api.namespace],
            stop_flag=self._stop,
        )
        try:
            asyncio.run(operator)
        except Exception as error:
            log.warning("the watch ended and will start again", cause=type(error).__name__)

    async def _log_in(self, **_: Any) -> kopf.ConnectionInfo:
        """Give kopf the credentials of `Api`. When a token expires kopf calls this again, and gets the renewed one."""
        configuration = self._api.configuration
        bearer = configuration.auth_settings().get("BearerToken", {})
        header = bearer.get("value") or ""  # This has the form "Bearer TOKEN".
        return kopf.ConnectionInfo(
            server=configuration.host,
            ca_path=configuration.ssl_ca_cert,
            insecure=not configuration.verify_ssl,
            token=header.rpartition(" ")[2] or None,
            certificate_path=configuration.cert_file,
            private_key_path=configuration.key_file,
        )

    async def _forward_event(self, *, event: Any, param: Any = None, **_: Any) -> None:
        """kopf calls this in its own thread. `param` is the Kind with which the handler was registered."""
        if not self._stop.is_set():
            deleted = event["type"] == "DELETED"
            self._caller_loop.call_soon_threadsafe(self._on_event, param, event["object"], deleted)


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False  # Posting would write kopf's log lines to the cluster as Events.
    settings.scanning.disabled = True  # Scanning would need permission to watch CRDs and namespaces.
    settings.process.ultimate_exiting_timeout = None  # By default, kopf kills the process some time after it fails.
    # The server ends each watch request after a minute, so a connection that stays open for longer is dead.
    settings.watching.server_timeout = 60
    settings.watching.client_timeout = 70
    settings.watching.connect_timeout = 10
    settings.watching.reconnect_backoff = 0.5
    settings.networking.connect_timeout = 10
    settings.networking.error_backoffs = (1, 2, 3)
    return settings
