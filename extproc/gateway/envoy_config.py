"""Bootstrap configurations for a local Envoy: one that asks the picker, and a round-robin one to compare it with."""

import ssl
from dataclasses import dataclass
from typing import Any, Self

import certifi

from extproc.gateway.messages import DESTINATION, UPSTREAM_ADDRESS
from extproc.settings import Settings
from extproc.types import OWN_PROXY_HEADER, RETRY_HEADERS, TLS_NAME_HEADER

Json = dict[str, Any]
Addresses = list[tuple[str, int]]

_TYPE_PREFIX = "type.googleapis.com/envoy.extensions."
# Envoy's circuit breakers default to 1,024, which a pool with long streaming responses soon exceeds.
_CIRCUIT_BREAKER_LIMIT = 40_000
_STREAMS_PER_CONNECTION = 32
_RETRY_BODY_BYTES = 8 * 2**20  # Envoy keeps a body of up to this size until the response begins, to send it again.


@dataclass(frozen=True, slots=True)
class EngineTrust:
    """How Envoy checks the certificate of an engine that serves TLS. With no file, it accepts any."""

    ca_file: str | None = None
    check_name: bool = False

    @classmethod
    def of(cls, settings: Settings) -> Self:
        if not settings.engine_tls_verify:
            return cls()
        ca_file = settings.engine_ca_file or ssl.get_default_verify_paths().cafile or certifi.where()
        return cls(str(ca_file), settings.checks_engine_names)


def picking_config(
    host: str,
    port: int,
    pickers: Addresses,
    tls: bool,
    workers: bool = False,
    trust: EngineTrust | None = None,
    retries: bool = True,
) -> Json:
    """Listen on `host` and `port`, and send each request to the endpoint that one of the `pickers` names.

    Without `trust`, no engine is reached over TLS.
    """
    # Envoy connects to whatever address these headers name, so a client's copies are removed before the picker runs.
    mutations: list[Json] = [{"remove": name} for name in (DESTINATION, *RETRY_HEADERS, TLS_NAME_HEADER)]
    mutations.append({"append": {"header": {"key": OWN_PROXY_HEADER, "value": "1"}}})
    drop_destination = {
        "@type": _TYPE_PREFIX + "filters.http.header_mutation.v3.HeaderMutation",
        "mutations": {"request_mutations": mutations},
    }
    ext_proc = {
        "@type": _TYPE_PREFIX + "filters.http.ext_proc.v3.ExternalProcessor",
        "grpc_service": {"envoy_grpc": {"cluster_name": "picker"}},
        "processing_mode": {
            "request_body_mode": "FULL_DUPLEX_STREAMED",
            "request_trailer_mode": "SEND",
            # Response bodies are off, so that streamed tokens cost the picker nothing. Asking for the trailers keeps
            # the gRPC stream open until the response ends, which tells the picker when to release the request's load.
            "response_body_mode": "NONE",
            "response_trailer_mode": "SEND",
        },
        "response_attributes": [UPSTREAM_ADDRESS],
        "message_timeout": "60s",
    }
    filters = [
        {"name": "drop_destination", "typed_config": drop_destination},
        {"name": "ext_proc", "typed_config": ext_proc},
    ]

    clusters = [_picker_cluster(pickers, tls, workers), *_named_by_header("engines", None, retries)]
    routes = _routes("engines", retries)
    if trust:
        tls_clusters = _named_by_header("tls-engines", trust, retries)
        (options,) = tls_clusters[0]["typed_extension_protocol_options"].values()
        options["upstream_http_protocol_options"] = {
            "auto_sni": True,
            "auto_san_validation": trust.check_name,
            "override_auto_sni_header": TLS_NAME_HEADER,
        }
        clusters += tls_clusters
        routes = _routes("tls-engines", retries, TLS_NAME_HEADER) + routes
    return _bootstrap(host, port, filters, routes, clusters)


def round_robin_config(host: str, port: int, engines: Addresses) -> Json:
    """Listen on `host` and `port`, and send requests to the `engines` in turn, with no picker."""
    return _bootstrap(host, port, [], _routes("engines", retries=False), [_engines_cluster("engines", engines)])


def _routes(cluster: str, retries: bool, *needed_headers: str) -> list[Json]:
    """A request is retried only if the picker has named where to, and it never reached an engine."""

    def route(*headers: str) -> Json:
        match = {"prefix": "/", "headers": [{"name": name, "present_match": True} for name in headers]}
        return {"match": match, "route": {"cluster": cluster, "timeout": "0s"}}

    retrying = route(*needed_headers, RETRY_HEADERS[0])
    retrying["route"]["retry_policy"] = {"retry_on": "connect-failure", "num_retries": len(RETRY_HEADERS)}
    retrying["request_body_buffer_limit"] = _RETRY_BODY_BYTES
    return [retrying, route(*needed_headers)] if retries else [route(*needed_headers)]


def _named_by_header(name: str, trust: EngineTrust | None, retries: bool) -> list[Json]:
    """An ORIGINAL_DST cluster reads one address from one header. So each try has a cluster and a header of its own."""
    if not retries:
        return [_original_dst_cluster(name, DESTINATION, trust)]
    headers = (DESTINATION, *RETRY_HEADERS)
    tries = [_original_dst_cluster(f"{name}-{number}", header, trust) for number, header in enumerate(headers)]
    in_turn = {
        "@type": _TYPE_PREFIX + "clusters.composite.v3.ClusterConfig",
        "clusters": [{"name": each["name"]} for each in tries],
    }
    composite = _engines_cluster(name, []) | {
        "lb_policy": "CLUSTER_PROVIDED",
        "cluster_type": {"name": "envoy.clusters.composite", "typed_config": in_turn},
    }
    return [composite, *tries]


def _original_dst_cluster(name: str, header: str, trust: EngineTrust | None) -> Json:
    cluster = _engines_cluster(name, [])
    cluster["type"] = "ORIGINAL_DST"
    cluster["lb_policy"] = "CLUSTER_PROVIDED"
    cluster["original_dst_lb_config"] = {"use_http_header": True, "http_header_name": header}
    if trust:
        validation = {"validation_context": {"trusted_ca": {"filename": trust.ca_file}}} if trust.ca_file else {}
        cluster["transport_socket"] = _tls_socket(validation)
    return cluster


def _tls_socket(common: Json) -> Json:
    context = {"@type": _TYPE_PREFIX + "transport_sockets.tls.v3.UpstreamTlsContext", "common_tls_context": common}
    return {"name": "tls", "typed_config": context}


def _bootstrap(host: str, port: int, filters: list[Json], routes: list[Json], clusters: list[Json]) -> Json:
    """One listener that runs these HTTP filters, and then takes the first route that matches."""
    router = {"name": "router", "typed_config": {"@type": _TYPE_PREFIX + "filters.http.router.v3.Router"}}
    connection_manager = {
        "@type": _TYPE_PREFIX + "filters.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": "kvpick",
        "stream_idle_timeout": "3600s",
        # HTTP/1.0 is accepted because older releases of nginx use it by default when they proxy.
        "http_protocol_options": {"accept_http_10": True, "default_host_for_http_10": "kvpick"},
        "upgrade_configs": [{"upgrade_type": "websocket"}],
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": routes}]},
        "http_filters": [*filters, router],
    }
    listener = {
        "name": "front",
        "address": {"socket_address": {"address": host, "port_value": port, "ipv4_compat": host == "::"}},
        "enable_reuse_port": False,
        "filter_chains": [{"filters": [{"name": "http", "typed_config": connection_manager}]}],
    }
    return {"static_resources": {"listeners": [listener], "clusters": clusters}}


def _picker_cluster(addresses: Addresses, tls: bool, workers: bool) -> Json:
    # Each connection reaches one worker, so a limit on its streams makes Envoy use several workers at once.
    http2 = {"max_concurrent_streams": _STREAMS_PER_CONNECTION} if workers else {}
    cluster = _cluster("picker", {"explicit_http_config": {"http2_protocol_options": http2}}, addresses)
    if tls:
        cluster["transport_socket"] = _tls_socket({"alpn_protocols": ["h2"]})
    return cluster


def _engines_cluster(name: str, addresses: Addresses) -> Json:
    http_options = {
        "explicit_http_config": {"http_protocol_options": {}},
        # vLLM closes a connection after five idle seconds. Envoy closes it sooner, so that it never sends a request on
        # a connection that vLLM is closing.
        "common_http_protocol_options": {"idle_timeout": "4s"},
    }
    return _cluster(name, http_options, addresses)


def _cluster(name: str, http_options: Json, addresses: Addresses) -> Json:
    options_type = "upstreams.http.v3.HttpProtocolOptions"
    thresholds = {
        "max_connections": _CIRCUIT_BREAKER_LIMIT,
        "max_pending_requests": _CIRCUIT_BREAKER_LIMIT,
        "max_requests": _CIRCUIT_BREAKER_LIMIT,
        "max_retries": _CIRCUIT_BREAKER_LIMIT,
    }
    cluster = {
        "name": name,
        "circuit_breakers": {"thresholds": [thresholds]},
        "typed_extension_protocol_options": {
            f"envoy.extensions.{options_type}": {"@type": _TYPE_PREFIX + options_type, **http_options}
        },
    }
    if addresses:
        endpoints = [_lb_endpoint(host, port) for host, port in addresses]
        cluster["load_assignment"] = {"cluster_name": name, "endpoints": [{"lb_endpoints": endpoints}]}
    return cluster


def _lb_endpoint(host: str, port: int) -> Json:
    return {"endpoint": {"address": {"socket_address": {"address": host, "port_value": port}}}}
