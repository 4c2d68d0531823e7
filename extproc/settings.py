"""The picker's settings. Each field is a flag of `kvpick serve` and an environment variable, and is described here."""

import ipaddress
import json
import os
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_BYTES |= {unit + b: 1024**power for power, unit in enumerate(("ki", "mi", "gi"), 1) for b in ("", "b")}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600}
_BODY_MODES = ("FULL_DUPLEX_STREAMED", "BUFFERED", "STREAMED", "NONE")


class SettingsError(Exception):
    """The picker cannot start as it is set up. The message is one line that says what to change."""


def cannot_listen(flags: str, host: str, port: int, error: OSError) -> SettingsError:
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
    return SettingsError(f"cannot listen on {host} port {port}: {cause}; change {flags}")


def ip(text: str) -> str:
    return str(ipaddress.ip_address(text.strip().strip("[]")))


def size(text: str) -> int:
    if (value := int(_quantity(text, _BYTES, "a size such as 1048576 or 64MiB"))) < 1:
        raise ValueError("a size must be at least one byte")
    return value


def duration(text: str) -> float:
    return _quantity(text, _SECONDS, "a time such as 30, 30s or 200ms")


def port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text.strip()) or int(text) > 65535:
        raise ValueError(f"{text!r} is not a port number")
    return int(text)


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def objective(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"\s*([^=\s]+)\s*=\s*([-+]?[0-9]{1,9})\s*", text)):
        raise ValueError(f"{text!r} is not of the form NAME=PRIORITY")
    return match[1], int(match[2])


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError("it must be a JSON object")
    return value


def _quantity(text: str, units: dict[str, Any], wanted: str) -> float:
    match = re.fullmatch(r"([0-9]+\.?[0-9]*(?:e\+?[0-9]{1,2})?)\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in units:
        raise ValueError(f"{text!r} is not {wanted}")
    return float(float(match[1]) * units[match[2]])


def _flag(default: Any, kind: Callable[[str], Any] | tuple[str, ...], metavar: str, meaning: str) -> Any:
    """A default in text is parsed like the flag, so that `--help` shows it as a user would write it."""
    parsed = kind(default) if isinstance(default, str) and callable(kind) else default
    return field(default=parsed, metadata={"kind": kind, "metavar": metavar, "help": meaning, "shown": default})


def _secret(metavar: str, meaning: str) -> Any:
    return field(default=None, repr=False, metadata=_flag(None, str, metavar, meaning).metadata)


@dataclass(frozen=True)
class Settings:
    pool_name: str | None = _flag(None, str, "NAME", "Follow this InferencePool, in-cluster or through KUBECONFIG.")
    pool_namespace: str | None = _flag(None, str, "NAME", "The pool's namespace. Default: the picker's own.")
    prefix_index: str | None = _flag(None, str, "NAME", "Report to the status of this PrefixIndex.")
    resync_interval: float = _flag("10s", duration, "TIME", "How often the pool's pods are listed in full.")
    endpoint: tuple[str, ...] = _flag(
        (),
        str,
        "HOST:PORT[,events=PORT][,replay=PORT][,role=ROLE]",
        "A model server. Repeat it for a pool without Kubernetes.",
    )
    endpoints_file: Path | None = _flag(None, Path, "FILE", "Endpoints, one a line. It is read again when it changes.")
    kv_events_port: int | None = _flag(
        None, port, "PORT", "KV event port of endpoints that name none. Default: as the engine reports, else 5557."
    )
    kv_replay_port: int | None = _flag(
        None, port, "PORT", "KV replay port of endpoints that name none. Default: as the engine reports, else none."
    )
    engine_api_key_file: Path | None = _flag(None, Path, "FILE", "Holds the API key, for engines that require one.")

    tokenizer: str | None = _flag(
        None, str, "NAME_OR_DIR", "The model's hub name or folder. Default: as the engines say."
    )
    chat_template: Path | None = _flag(None, Path, "FILE", "The chat template, if the engines override the model's.")
    chat_template_kwargs: dict[str, Any] | None = _flag(
        None, json_object, "JSON", "The engines' default chat template variables."
    )
    max_index_memory: int = _flag("1GiB", size, "SIZE", "Past it, the oldest index entries go.")

    redis_url: str | None = _secret("URL", "Share the index and load through this Redis or Valkey.")
    redis_password: str | None = _secret("TEXT", "Its password, if the URL has none.")
    index_secret: str | None = _secret("TEXT", "At least 16 random characters, the same on every replica.")

    objective: tuple[tuple[str, int], ...] = _flag(
        (), objective, "NAME=PRIORITY", "A priority that requests may name, like an InferenceObjective. Repeatable."
    )
    hold: bool = _flag(False, bool, "BOOL", "Keep a request at the picker until its endpoint can begin it.")
    hold_for_endpoints: bool = _flag(False, bool, "BOOL", "While the pool is empty, keep requests and do not send 503.")
    hold_timeout: float = _flag("60s", duration, "TIME", "How long a request may be held.")
    hold_max_requests: int = _flag("2000", count, "N", "How many requests this replica may hold.")
    hold_max_bytes: int = _flag("256MiB", size, "SIZE", "How large their bodies may be together.")
    session_header: str | None = _flag(None, str, "NAME", "Requests with the same value in it go to the same endpoint.")
    prefill_min_tokens: int = _flag("256", count, "N", "Uncached tokens from which a prefill endpoint is used.")
    fallback_endpoints: int = _flag("0", count, "N", "Runners-up to list after the destination. Not every gateway can.")
    emit_endpoint_scores: bool = _flag(False, bool, "BOOL", "Put every candidate's score in the metadata.")

    bind_address: str | None = _flag(None, ip, "IP", "Default: all interfaces with --pool-name, else loopback.")
    grpc_port: int = _flag(9002, port, "PORT", "The ext-proc port.")
    grpc_health_port: int = _flag(9003, port, "PORT", "Plaintext gRPC health.")
    metrics_port: int = _flag(9090, port, "PORT", "Prometheus metrics.")
    admin_port: int = _flag(9091, port, "PORT", "For explain, top and doctor. Always on loopback.")
    proxy_port: int | None = _flag(None, port, "PORT", "Also run an Envoy here, as an OpenAI-compatible front door.")
    secure_serving: bool = _flag(True, bool, "BOOL", "TLS on the ext-proc port.")
    cert_path: Path | None = _flag(None, Path, "DIR", "Holds tls.crt and tls.key. Default: a self-signed pair.")

    max_body_bytes: int = _flag("64MiB", size, "SIZE", "A larger request body gets 413.")
    max_buffered_bytes: int = _flag("512MiB", size, "SIZE", "Of all requests. Past it, large ones are routed on load.")
    body_timeout: float = _flag("30s", duration, "TIME", "A body that takes longer to come is routed on load.")
    request_body_mode: str = _flag(_BODY_MODES[0], _BODY_MODES, "MODE", "For a gateway that does not state its own.")
    response_body_mode: str = _flag(_BODY_MODES[0], _BODY_MODES, "MODE", "For a gateway that does not state its own.")
    message_timeout: float = _flag("200ms", duration, "TIME", "How long a BUFFERED gateway waits for our answer.")
    conformance_headers: bool = _flag(
        False, bool, "BOOL", "Obey the conformance suite's test headers. They let a client choose its endpoint."
    )
    drain_delay: float | None = _flag(
        None, duration, "TIME", "How long to take new requests after SIGTERM. Default: 5s with --pool-name, else 0."
    )
    drain_timeout: float = _flag("120s", duration, "TIME", "How long running requests may take to end at shutdown.")
    zap_encoder: str | None = _flag(
        None, ("json", "console"), "FORMAT", "Log format; by default console only on a terminal."
    )
    log_level: str = _flag("info", ("debug", "info", "warning", "error"), "LEVEL", "With debug, each pick is logged.")
    debug_header: bool = _flag(False, bool, "BOOL", "Tell clients their endpoint and cached tokens, in x-kvpick.")
    tracing: bool = _flag(False, bool, "BOOL", "Export a span for each pick, as the OTEL_* variables say.")

    @property
    def listen_host(self) -> str:
        return self.bind_address or (_all_interfaces() if self.pool_name else "127.0.0.1")

    def validate(self) -> None:
        static = bool(self.endpoint or self.endpoints_file)
        if not static and not self.pool_name:
            raise SettingsError("there is no pool: give --endpoint, --endpoints-file or --pool-name")
        if static and self.pool_name:
            raise SettingsError("--pool-name cannot be combined with --endpoint or --endpoints-file")
        if self.prefix_index and not self.pool_name:
            raise SettingsError("--prefix-index needs --pool-name")
        if self.resync_interval < 0.1:
            raise SettingsError("--resync-interval must be at least 100ms")
        if self.redis_url and not self.index_secret:
            raise SettingsError(
                "--redis-url needs --index-secret: 16 or more random characters, the same on each replica"
            )
        if self.index_secret is not None and len(self.index_secret) < 16:
            raise SettingsError("--index-secret must have at least 16 characters")
        if self.index_secret and re.search("[\ud800-\udfff]", self.index_secret):
            raise SettingsError("--index-secret must be UTF-8 text; give random bytes in base64")
        if self.proxy_port and self.fallback_endpoints:
            raise SettingsError("--fallback-endpoints does not work with --proxy-port, whose Envoy takes one address")
        if self.proxy_port == 0:
            raise SettingsError("--proxy-port needs a fixed port, not 0")


def _all_interfaces() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def read_file(flag: str, path: Path) -> str:
    try:
        raw = path.read_bytes()
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise SettingsError(f"cannot read {flag} {path}: {error.strerror}") from error
    except ValueError as error:
        raise SettingsError(f"cannot read {flag} {path}: it is not UTF-8 text") from error
