"""The picker's calls to the Kubernetes API.

The `kubernetes` client blocks, so each call runs in a thread. Replies are read as plain JSON, because the client's own
models take seconds to build for a large pool.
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
    """A type of Kubernetes resource. As a string it reads as it does in kubectl."""

    group: str
    version: str
    plural: str

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural


PODS = Kind("", "v1", "pods")
POOLS = Kind("inference.networking.k8s.io", "v1", "inferencepools")


class ApiError(Exception):
    """A call failed. The message is written to be shown in a check. `status` is None if the server did not answer."""

    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status


class Api:
    """An async client for one namespace. Every call raises ApiError if it fails, and none is retried."""

    def __init__(self, namespace: str | None) -> None:
        """Without a namespace, the service account's or the kubeconfig's is used."""
        self.configuration = client.Configuration()
        own_namespace = self._load_credentials()
        self.namespace = namespace or own_namespace
        self.configuration.retries = 0  # The callers retry on their own timers.
        self._client = client.ApiClient(self.configuration)
        self._custom = client.CustomObjectsApi(self._client)

    async def pods(self, labels: dict[str, str]) -> Json:
        """List the pods that have all of these labels."""
        method = client.CoreV1Api(self._client).list_namespaced_pod
        return await self._call("list", PODS, method, self.namespace, label_selector=label_selector(labels))

    async def list(self, kind: Kind, name: str | None = None) -> Json:
        """List custom resources. With a name, the list has that object or is empty, so a 404 always means no CRD."""
        method = self._custom.list_namespaced_custom_object
        options = {"field_selector": f"metadata.name={name}"} if name else {}
        return await self._call("list", kind, method, *self._path(kind), **options)

    async def get(self, kind: Kind, name: str) -> Json:
        return await self._call("get", kind, self._custom.get_namespaced_custom_object, *self._path(kind), name)

    async def replace_status(self, kind: Kind, body: Json, dry_run: bool) -> Json:
        """Write an object's status. This fails with a 409 if the object has changed since `body` was read."""
        method = self._custom.replace_namespaced_custom_object_status
        name = body["metadata"]["name"]
        options = {"dry_run": "All"} if dry_run else {}
        return await self._call("update the status of", kind, method, *self._path(kind), name, body, **options)

    async def require(self, verb: str, kind: Kind) -> None:
        """Raise ApiError if the picker lacks this permission."""
        attributes = {"verb": verb, "group": kind.group, "resource": kind.plural, "namespace": self.namespace}
        method = client.AuthorizationV1Api(self._client).create_self_subject_access_review
        review = await self._call(verb, kind, method, {"spec": {"resourceAttributes": attributes}})
        if not review["status"]["allowed"]:
            raise self._forbidden(verb, kind)

    def _load_credentials(self) -> str:
        """Configure the client from the pod's service account, or from a kubeconfig. Returns its namespace."""
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and not os.environ.get("KUBECONFIG"):
                config.load_incluster_config(self.configuration)
                return _OWN_NAMESPACE.read_text().strip()
            path = os.environ.get("KUBECONFIG") or None
            config.load_kube_config(path, client_configuration=self.configuration, persist_config=False)
            _, current_context = config.list_kube_config_contexts(path)
            return str(current_context["context"].get("namespace", "default"))
        except Exception as error:  # For a broken kubeconfig, the client raises more than its own exception type.
            cause = _on_one_line(error)
            raise SettingsError(f"--pool-name needs a service account's token or KUBECONFIG: {cause}") from error

    def _path(self, kind: Kind) -> tuple[str, str, str, str]:
        """The arguments with which every call for a custom resource begins."""
        return kind.group, kind.version, self.namespace, kind.plural

    def _forbidden(self, verb: str, kind: Kind) -> ApiError:
        cause = f"The picker may not {verb} {kind} in namespace {self.namespace}."
        return ApiError(f"{cause} Add that permission to its Role.", 403)

    async def _call(self, verb: str, kind: Kind, method: Callable[..., Any], *arguments: Any, **options: Any) -> Json:
        """Call one of the client's methods in a thread. `verb` and `kind` are used only to describe an error."""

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
            reason = _on_one_line(error.reason)
            raise ApiError(f"The Kubernetes API answered {error.status} {reason}.", error.status) from error
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            cause = f"The Kubernetes API at {self.configuration.host} does not answer."
            raise ApiError(f"{cause} Check that the picker can reach it.", None) from error


def label_selector(labels: dict[str, str]) -> str:
    """The labels in the form that the API and kubectl take, such as `app=vllm,tier=gpu`."""
    return ",".join(f"{key}={value}" for key, value in labels.items())


def _on_one_line(value: object) -> str:
    return " ".join(str(value).split())
