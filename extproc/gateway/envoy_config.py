"""Bootstrap configurations for a local Envoy: one that asks the picker, and a round-robin one to compare it with."""

from typing import Any

from extproc.gateway.messages import DESTINATION

Json = dict[str, Any]
Addresses = list[tuple[str, int]]

_TYPE_PREFIX = "type.googleapis.com/envoy.extensions."
# Envoy's circuit breakers default to 1,024, which a pool with long streaming responses soon exceeds.
_CIRCUIT_BREAKER_LIMIT = 40_000
_STREAMS_PER_CONNECTION = 32


def picking_config(host: str, port: int, pickers: Addresses, tls: bool, workers: bool = False) -> Json:
    """Listen on `host` and `port`, and send each request to the endpoint that one of the `pickers` names."""
    # Envoy connects to whatever address this header names, so a client's copy is removed before the picker sets it.
    drop_destination = {
        "@type": _TYPE_PREFIX + "filters.http.header_mutation.v3.HeaderMutation",
        "mutations": {"request_mutations": [{"remove": DESTINATION}]},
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
        "message_timeout": "60s",
    }
    filters = [
        {"name": "drop_destination", "typed_config": drop_destination},
        {"name": "ext_proc", "typed_config": ext_proc},
    ]

    engines = _engines_cluster([])
    engines["type"] = "ORIGINAL_DST"
    engines["lb_policy"] = "CLUSTER_PROVIDED"
    engines["original_dst_lb_config"] = {"use_http_header": True, "http_header_name": DESTINATION}
    return _bootstrap(host, port, filters, [_picker_cluster(pickers, tls, workers), engines])


def round_robin_config(host: str, port: int, engines: Addresses) -> Json:
    """Listen on `host` and `port`, and send requests to the `engines` in turn, with no picker."""
    return _bootstrap(host, port, [], [_engines_cluster(engines)])


def _bootstrap(host: str, port: int, filters: list[Json], clusters: list[Json]) -> Json:
    """One listener that runs these HTTP filters, and then routes every request to the cluster named "engines"."""
    route = {"match": {"prefix": "/"}, "route": {"cluster": "engines", "timeout": "0s"}}
    router = {"name": "router", "typed_config": {"@type": _TYPE_PREFIX + "filters.http.router.v3.Router"}}
    connection_manager = {
        "@type": _TYPE_PREFIX + "filters.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": "kvpick",
        "stream_idle_timeout": "3600s",
        # HTTP/1.0 is accepted because older releases of nginx use it by default when they proxy.
        "http_protocol_options": {"accept_http_10": True, "default_host_for_http_10": "kvpick"},
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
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
        context = {
            "@type": _TYPE_PREFIX + "transport_sockets.tls.v3.UpstreamTlsContext",
            "common_tls_context": {"alpn_protocols": ["h2"]},
        }
        cluster["transport_socket"] = {"name": "tls", "typed_config": context}
    return cluster


def _engines_cluster(addresses: Addresses) -> Json:
    http_options = {
        "explicit_http_config": {"http_protocol_options": {}},
        # vLLM closes a connection after five idle seconds. Envoy closes it sooner, so that it never sends a request on
        # a connection that vLLM is closing.
        "common_http_protocol_options": {"idle_timeout": "4s"},
    }
    return _cluster("engines", http_options, addresses)


def _cluster(name: str, http_options: Json, addresses: Addresses) -> Json:
    options_type = "upstreams.http.v3.HttpProtocolOptions"
    thresholds = {
        "max_connections": _CIRCUIT_BREAKER_LIMIT,
        "max_pending_requests": _CIRCUIT_BREAKER_LIMIT,
        "max_requests": _CIRCUIT_BREAKER_LIMIT,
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
