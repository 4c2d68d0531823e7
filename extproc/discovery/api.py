"""The calls that we make to the Kubernetes API, through the `kubernetes` client, off the event loop.

Replies are read as plain JSON: the client's own models take seconds to build for a large pool.
"""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import urllib3
from kubernetes import client, config

from extproc.settings import SettingsError

Json = dict[str, Any]

_TIMEOUT_SECONDS = 10.0
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True, slots=True)
class Kind:
    group: str
    version: str
    plural: str

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural


PODS = Kind("", "v1", "pods")
POOLS = Kind("inference.networking.k8s.io", "v1", "inferencepools")


class ApiError(Exception):
    """The message gives the cause and its remedy. `status` is None when the server did not answer."""

    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status


class Api:
    def __init__(self, namespace: str | None) -> None:
        self.configuration = client.Configuration()
        own_namespace = self._log_in()
        self.namespace = namespace or own_namespace
        self.configuration.retries = 0  # Our callers try again on their own timers.
        self._client = client.ApiClient(self.configuration)
        self._custom = client.CustomObjectsApi(self._client)

    async def pods(self, labels: dict[str, str]) -> Json:
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        method = client.CoreV1Api(self._client).list_namespaced_pod
        return await self._call("list", PODS, method, self.namespace, label_selector=selector)

    async def list(self, kind: Kind, name: str | None = None) -> Json:
        only = {"field_selector": f"metadata.name={name}"} if name else {}
        return await self._call("list", kind, self._custom.list_namespaced_custom_object, *self._path(kind), **only)

    async def get(self, kind: Kind, name: str) -> Json:
        return await self._call("get", kind, self._custom.get_namespaced_custom_object, *self._path(kind), name)

    async def replace_status(self, kind: Kind, body: Json, rehearse: bool) -> Json:
        method, name = self._custom.replace_namespaced_custom_object_status, body["metadata"]["name"]
        options = {"dry_run": "All"} if rehearse else {}
        return await self._call("update the status of", kind, method, *self._path(kind), name, body, **options)

    async def require(self, verb: str, kind: Kind) -> None:
        """Raise if we lack this permission."""
        wanted = {"verb": verb, "group": kind.group, "resource": kind.plural, "namespace": self.namespace}
        method = client.AuthorizationV1Api(self._client).create_self_subject_access_review
        review = await self._call(verb, kind, method, {"spec": {"resourceAttributes": wanted}})
        if not review["status"]["allowed"]:
            raise self._forbidden(verb, kind)

    def _log_in(self) -> str:
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and not os.environ.get("KUBECONFIG"):
                config.load_incluster_config(self.configuration)
                return _OWN_NAMESPACE.read_text().strip()
            path = os.environ.get("KUBECONFIG") or None
            config.load_kube_config(path, client_configuration=self.configuration, persist_config=False)
            return str(config.list_kube_config_contexts(path)[1]["context"].get("namespace", "default"))
        except Exception as error:  # A kubeconfig can be wrong in ways that the client does not wrap.
            cause = " ".join(str(error).split())
            raise SettingsError(f"--pool-name needs a service account's token or KUBECONFIG: {cause}") from error

    def _path(self, kind: Kind) -> tuple[str, str, str, str]:
        return kind.group, kind.version, self.namespace, kind.plural

    def _forbidden(self, verb: str, kind: Kind) -> ApiError:
        return ApiError(f"The picker may not {verb} {kind} in namespace {self.namespace}. Add that to its Role.", 403)

    async def _call(self, verb: str, kind: Kind, method: Callable[..., Any], *arguments: Any, **options: Any) -> Json:
        def call() -> Json:
            reply = method(*arguments, **options, _preload_content=False, _request_timeout=_TIMEOUT_SECONDS)
            if reply.status >= 300:
                raise client.ApiException(reply.status, reply.reason)
            return msgspec.json.decode(reply.data, type=Json)

        try:
            return await asyncio.to_thread(call)
        except client.ApiException as error:
            if error.status == 403:
                raise self._forbidden(verb, kind) from error
            if error.status == 404 and verb == "list":
                raise ApiError(f"The cluster has no {kind}/{kind.version}. Install that CRD.", 404) from error
            reason = " ".join(str(error.reason).split())
            raise ApiError(f"The Kubernetes API answered {error.status} {reason}.", error.status) from error
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            raise ApiError(f"The Kubernetes API at {self.configuration.host} does not answer.", None) from error
