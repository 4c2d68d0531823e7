"""`Settings`. Each field becomes a flag of `kvpick serve` and `kvpick doctor`, and a KVPICK_* environment variable."""

import re
import socket
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from extproc.settings.errors import SettingsError
from extproc.settings.parsers import count, duration, ip, json_object, objective, per_model, pool, port, size, workers

_BODY_MODES = ("FULL_DUPLEX_STREAMED", "BUFFERED", "STREAMED", "NONE")


def _flag(default: Any, kind: Callable[[str], Any] | tuple[str, ...], metavar: str, meaning: str) -> Any:
    """Declare a field of `Settings` that is also a flag.

    `kind` is the parser of the flag's value, or a tuple of the allowed values. `meaning` is the help text.
    A default that is given as text, such as "64MiB", goes through the parser, and `--help` shows the text.
    """
    parsed = kind(default) if isinstance(default, str) and callable(kind) else default
    return field(default=parsed, metadata={"kind": kind, "metavar": metavar, "help": meaning, "shown": default})


def _secret(metavar: str, meaning: str) -> Any:
    """Declare a flag whose value is left out of the settings' repr, so that it cannot reach a log that way."""
    return field(default=None, repr=False, metadata=_flag(None, str, metavar, meaning).metadata)


@dataclass(frozen=True)
class Settings:
    """One field for each flag. The help texts here are also the flag table of docs/configuration.md."""

    # The pool and its engines.
    pool_name: str | None = _flag(
        None,
        str,
        "NAME",
        "Route to the pods of this InferencePool. kvpick reaches the Kubernetes API with its pod's service account, "
        "or through KUBECONFIG.",
    )
    pool: tuple[tuple[str, int | None], ...] = _flag(
        (),
        pool,
        "NAME=PORT",
        "Serve this pool on an ext-proc port of its own, in place of --pool-name and --grpc-port. Repeat the flag for "
        "each pool. It is the InferencePool of that name, or else the endpoints that have the option pool=NAME.",
    )
    pool_namespace: str | None = _flag(
        None, str, "NAME", "Look for the InferencePool in this namespace. Default: kvpick's own namespace."
    )
    prefix_index: str | None = _flag(
        None,
        str,
        "NAME",
        "Write the pool's routing status and check results to this PrefixIndex object, for kubectl to show. With "
        "--pool, each pool's object is named NAME-POOL.",
    )
    resync_interval: float = _flag(
        "10s",
        duration,
        "TIME",
        "List all of the pool's pods again at this interval, in case the Kubernetes watch missed a change.",
    )
    endpoint: tuple[str, ...] = _flag(
        (),
        str,
        "HOST:PORT[,events=PORT][,replay=PORT][,role=ROLE][,pool=NAME]",
        "Route to this model server, without Kubernetes. Repeat the flag for each server. Write https:// before one "
        "that serves TLS. The options give its KV event port, its replay port, its prefill/decode role and its "
        "pool.",
    )
    endpoints_file: Path | None = _flag(
        None,
        Path,
        "FILE",
        "Route to the model servers in this file, which has one on each line, written as for --endpoint. Changes to "
        "the file apply without a restart.",
    )
    kv_events_port: int | None = _flag(
        None,
        port,
        "PORT",
        "Subscribe to each engine's KV events on this port, plus its data-parallel rank, unless the endpoint has an "
        "events= option. Default: the port that the engine reports, or else 5557.",
    )
    kv_replay_port: int | None = _flag(
        None,
        port,
        "PORT",
        "Ask each engine to replay missed KV events on this port, plus its data-parallel rank, unless the endpoint "
        "has a replay= option. Default: the port that the engine reports, or else no replay.",
    )
    engine_api_key_file: Path | None = _flag(
        None,
        Path,
        "FILE",
        "Send the API key in this file with kvpick's own calls to the engines. Set it if the engines run with "
        "--api-key.",
    )
    engine_tls: bool = _flag(
        False,
        bool,
        "BOOL",
        "Reach every engine over HTTPS. Set it if the pods of an InferencePool run with --ssl-certfile. In a static "
        "list, https:// before an endpoint does the same for that one.",
    )
    engine_ca_file: Path | None = _flag(
        None,
        Path,
        "FILE",
        "Trust the PEM certificates in this file when an engine serves TLS. With this flag, the name in a "
        "pod's certificate is not checked, since pods are reached by IP address. Default: the system's authorities, or "
        "SSL_CERT_FILE.",
    )
    engine_tls_verify: bool = _flag(
        True,
        bool,
        "BOOL",
        "Verify the certificates of engines that serve TLS. With false, any certificate is accepted.",
    )

    # Tokenizing and the index.
    tokenizer: str | None = _flag(
        None,
        str,
        "NAME_OR_DIR",
        "Load the tokenizer from this Hugging Face model name or local folder. kvpick does not start if the hub "
        "refuses the name or the folder is missing. Default: load each model that the engines report, in the "
        "background.",
    )
    tokenizer_revision: str | None = _flag(
        None, str, "REVISION", "Load --tokenizer from this branch, tag or commit of the hub. Default: main."
    )
    model_tokenizer: tuple[tuple[str, str], ...] = _flag(
        (),
        per_model,
        "MODEL=NAME_OR_DIR",
        "As --tokenizer, for the engines that serve or have loaded this model. Repeat the flag for each model.",
    )
    model_chat_template: tuple[tuple[str, str], ...] = _flag(
        (),
        per_model,
        "MODEL=FILE",
        "As --chat-template, for the engines that serve or have loaded this model. Repeat the flag for each model.",
    )
    chat_template: Path | None = _flag(
        None,
        Path,
        "FILE",
        "Render chats with the Jinja template in this file, in place of the model's own. Set it if the engines run "
        "with --chat-template.",
    )
    chat_template_kwargs: dict[str, Any] | None = _flag(
        None,
        json_object,
        "JSON",
        "Pass the variables in this JSON object to the chat template by default. Set it to the engines' "
        "--default-chat-template-kwargs.",
    )
    speculative_block_drop: str = _flag(
        "auto",
        ("auto", "true", "false"),
        "auto|true|false",
        "State whether the engines drop the last block of a cache hit, as vLLM 0.32 does with EAGLE or MTP. With auto, "
        "kvpick learns it from each engine's first hits.",
    )
    max_index_memory: int = _flag(
        "1GiB",
        size,
        "SIZE",
        "Limit the memory of each pool's index of cached blocks. Above the limit, kvpick drops the oldest entries and "
        "may miss cache hits.",
    )

    # Sharing between replicas.
    redis_url: str | None = _secret(
        "URL",
        "Share the index and the in-flight requests with other replicas through this Redis or Valkey server. It needs "
        "--index-secret.",
    )
    redis_password: str | None = _secret("TEXT", "Log in to Redis with this password, if --redis-url contains none.")
    index_secret: str | None = _secret(
        "TEXT",
        "Use this secret to hash prompt blocks and to encrypt what is stored in Redis. It must have at least 16 "
        "random characters, and be the same on every replica.",
    )

    # Flow control and scheduling.
    objective: tuple[tuple[str, int], ...] = _flag(
        (),
        objective,
        "NAME=PRIORITY",
        "Give this priority to requests whose x-llm-d-inference-objective header has this name, as an "
        "InferenceObjective would. Requests with a negative priority get 429 while the pool is saturated. Repeat the "
        "flag for each objective.",
    )
    hold: bool = _flag(
        False,
        bool,
        "BOOL",
        "Turn on queueing (flow control). When a request's best endpoint is too busy to start it, the request waits "
        "in kvpick's queue, ordered by priority and tenant.",
    )
    hold_for_endpoints: bool = _flag(
        False,
        bool,
        "BOOL",
        "Queue requests while the pool has no endpoints, instead of answering 503, so that the pool can scale from "
        "zero.",
    )
    hold_timeout: float = _flag(
        "60s",
        duration,
        "TIME",
        "Reject a request that has been queued for this long. It gets 429, or 503 if the pool is still empty.",
    )
    hold_max_requests: int = _flag(
        "2000",
        count,
        "N",
        "Queue at most this many requests on each replica. Above the limit, requests of the lowest priority get 429.",
    )
    hold_max_bytes: int = _flag(
        "256MiB",
        size,
        "SIZE",
        "Limit the total size of the queued request bodies on each replica. Above the limit, requests of the lowest "
        "priority get 429.",
    )
    session_header: str | None = _flag(
        None,
        str,
        "NAME",
        "Turn on session affinity. Requests that have the same value in this header go to the same endpoint.",
    )
    prefill_min_tokens: int = _flag(
        "256",
        count,
        "N",
        "With prefill/decode roles, use a separate prefill endpoint only if the decode endpoint lacks at least this "
        "many of the prompt's tokens in its cache.",
    )
    fallback_endpoints: int = _flag(
        "0",
        count,
        "N",
        "List this many next-best endpoints after the chosen one, for the gateway to retry on. Istio accepts such a "
        "list, and agentgateway does not. The Envoy of --proxy-port retries without this flag.",
    )
    emit_endpoint_scores: bool = _flag(
        False, bool, "BOOL", "Send the gateway a score for every candidate endpoint, in the envoy.lb dynamic metadata."
    )

    # Ports and TLS.
    bind_address: str | None = _flag(
        None,
        ip,
        "IP",
        "Listen on this address for ext-proc, gRPC health, metrics and the other ports. Default: all interfaces for "
        "an InferencePool, and loopback otherwise.",
    )
    grpc_port: int = _flag(
        9002,
        port,
        "PORT",
        "Serve Envoy's external processing (ext-proc) protocol on this port. The gateway connects to it.",
    )
    front_port: int | None = _flag(
        None,
        port,
        "PORT",
        "With --pool, also serve ext-proc on this port, and choose each request's pool by its model. --proxy-port does "
        "that without this flag.",
    )
    grpc_health_port: int = _flag(9003, port, "PORT", "Serve gRPC health checks on this port, without TLS.")
    metrics_port: int = _flag(9090, port, "PORT", "Serve Prometheus metrics on this port, at /metrics.")
    admin_port: int = _flag(
        9091,
        port,
        "PORT",
        "Serve the admin API, which the explain, top and doctor commands use, on this port. It listens only on "
        "loopback.",
    )
    proxy_port: int | None = _flag(
        None,
        port,
        "PORT",
        "Also start an Envoy that accepts OpenAI-compatible requests on this port and routes them with kvpick, so "
        "that no gateway is needed. With several pools, it routes by model.",
    )
    secure_serving: bool = _flag(True, bool, "BOOL", "Use TLS on the ext-proc port.")
    cert_path: Path | None = _flag(
        None,
        Path,
        "DIR",
        "Read the ext-proc port's certificate and key from tls.crt and tls.key in this folder, and reload them when "
        "they change. Default: a self-signed certificate.",
    )

    # Measuring the gain.
    shadow_port: int | None = _flag(
        None,
        port,
        "PORT",
        "Take the requests that a gateway mirrors to this HTTP port, answer 204 and forward nothing. `kvpick report` "
        "then shows the hit rate that was there to be had.",
    )
    record_trace: Path | None = _flag(
        None,
        Path,
        "FILE",
        "Append a row for each routed or mirrored request to this file, for `kvpick replay`. A row has times, lengths "
        "and keyed block ids, and no text or token ids.",
    )
    record_trace_max_bytes: int = _flag("1GiB", size, "SIZE", "Stop recording when the trace has this size.")

    # Processes.
    workers: int | Literal["auto"] = _flag(
        "0",
        workers,
        "N_OR_auto",
        "Run this many worker processes beside the router, to use more than one core. They serve the ext-proc port, "
        "tokenize and read the engines. With auto, there is one for each core of the CPU limit, less one for the "
        "router. With 0, one process does everything.",
    )

    # The ext-proc exchange with the gateway.
    max_body_bytes: int = _flag("64MiB", size, "SIZE", "Reject a request with 413 if its body is larger than this.")
    max_buffered_bytes: int = _flag(
        "512MiB",
        size,
        "SIZE",
        "Limit the total size of the request bodies that kvpick buffers at one time. Above the limit, bodies over 64 "
        "KiB are not tokenized, and are routed by load alone. A quarter of this size is read at a time.",
    )
    body_timeout: float = _flag(
        "30s",
        duration,
        "TIME",
        "Wait this long for a request's whole body to arrive. After that, the request is routed by load alone.",
    )
    request_body_mode: str = _flag(
        _BODY_MODES[0],
        _BODY_MODES,
        "MODE",
        "Assume that the gateway sends request bodies in this ext-proc mode, if it does not announce its mode. "
        "Cache-aware routing and model rewrites need FULL_DUPLEX_STREAMED or BUFFERED.",
    )
    response_body_mode: str = _flag(
        _BODY_MODES[0],
        _BODY_MODES,
        "MODE",
        "Assume that the gateway sends response bodies in this ext-proc mode, if it does not announce its mode.",
    )
    message_timeout: float = _flag(
        "200ms",
        duration,
        "TIME",
        "Set this to the gateway's ext-proc message_timeout if it sends request bodies in BUFFERED mode. kvpick "
        "spends at most three quarters of it on tokenizing and queueing a request.",
    )
    conformance_headers: bool = _flag(
        False,
        bool,
        "BOOL",
        "Obey the test headers of the Gateway API Inference Extension's conformance suite. They let a client choose "
        "its endpoint, so use this only in tests.",
    )

    # Shutdown.
    drain_delay: float | None = _flag(
        None,
        duration,
        "TIME",
        "After SIGTERM, keep accepting new requests for this long, while gateways learn that this replica is not "
        "ready. Default: 5s for an InferencePool, and 0 otherwise.",
    )
    drain_timeout: float = _flag(
        "120s",
        duration,
        "TIME",
        "At shutdown, after --drain-delay, wait at most this long for in-flight requests to finish.",
    )

    # Logs and traces.
    zap_encoder: str | None = _flag(
        None,
        ("json", "console"),
        "FORMAT",
        "Write logs in this format. The default is console on a terminal, and json otherwise.",
    )
    log_level: str = _flag(
        "info",
        ("debug", "info", "warning", "error"),
        "LEVEL",
        "Log messages of this level and above. The debug level adds a line for each routed request.",
    )
    access_log: bool = _flag(
        False, bool, "BOOL", "Log a line for each request when it ends, with the fields of `explain --request-id`."
    )
    debug_header: bool = _flag(
        False,
        bool,
        "BOOL",
        "Add an x-kvpick header to each response, which tells the client the chosen endpoint and how many prompt "
        "tokens were predicted to be cached there.",
    )
    tracing: bool = _flag(
        False,
        bool,
        "BOOL",
        "Export an OpenTelemetry span for each routing decision. Configure the exporter with the standard OTEL_* "
        "environment variables.",
    )

    @property
    def is_static(self) -> bool:
        return bool(self.endpoint or self.endpoints_file)

    @property
    def in_kubernetes(self) -> bool:
        return bool(self.pool_name or (self.pool and not self.is_static))

    def of_each_pool(self) -> dict[str, Self]:
        """Each pool's name, and the settings that a picker of that pool alone would have. The name may be empty."""
        if not self.pool:
            return {self.pool_name or "": self}
        return {
            name: replace(
                self,
                pool_name=None if self.is_static else name,
                grpc_port=port or 0,
                prefix_index=self.prefix_index and f"{self.prefix_index}-{name}",
                max_buffered_bytes=max(self.max_buffered_bytes // len(self.pool), 1),
            )
            for name, port in self.pool
        }

    @property
    def listen_host(self) -> str:
        return self.bind_address or (_all_interfaces() if self.in_kubernetes else "127.0.0.1")

    @property
    def checks_engine_names(self) -> bool:
        """Certificates seldom name a pod's IP address, so a pod needs only to be signed by the given authority."""
        return self.engine_tls_verify and not (self.in_kubernetes and self.engine_ca_file)

    def validate(self) -> None:
        """Raise SettingsError if a value is out of range, or if flags are missing or contradict each other."""
        self._validate_pools()
        if self.tokenizer_revision and not self.tokenizer:
            raise SettingsError("--tokenizer-revision needs --tokenizer")
        for flag, pairs in (("tokenizer", self.model_tokenizer), ("chat-template", self.model_chat_template)):
            if len(dict(pairs)) < len(set(pairs)):
                raise SettingsError(f"--model-{flag} gives two values for one model")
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
            raise SettingsError("--fallback-endpoints does not work with --proxy-port, whose Envoy retries by itself")
        if self.engine_ca_file and not self.engine_tls_verify:
            raise SettingsError("--engine-ca-file has no effect with --engine-tls-verify=false; give only one")
        if self.proxy_port == 0:
            raise SettingsError("--proxy-port needs a fixed port, not 0")

    def _validate_pools(self) -> None:
        if not self.is_static and not self.in_kubernetes:
            raise SettingsError("there is no pool: give --endpoint, --endpoints-file or --pool-name")
        if self.pool_name and (self.is_static or self.pool):
            raise SettingsError("--pool-name cannot be combined with --endpoint, --endpoints-file or --pool")
        if self.prefix_index and not self.in_kubernetes:
            raise SettingsError("--prefix-index needs --pool-name, or --pool without --endpoint")
        if self.front_port is not None and not self.pool:
            raise SettingsError("--front-port needs --pool")
        names: set[str] = set()
        ports = {self.front_port, self.grpc_health_port, self.metrics_port, self.admin_port}
        ports |= {self.proxy_port, self.shadow_port}
        for name, number in self.pool:
            if number is None:
                raise SettingsError(f"--pool {name} needs a port, as in --pool {name}=9002")
            if name in names:
                raise SettingsError(f"--pool {name} is given twice")
            if number and number in ports:
                raise SettingsError(f"--pool {name} needs a port of its own, and {number} has another use")
            names.add(name)
            ports.add(number)


def _all_interfaces() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
