"""Envoy configurations: one that asks the picker where to send each request, and plain round robin to compare."""

from typing import Any

from extproc.gateway.messages import DESTINATION

Json = dict[str, Any]
Addresses = list[tuple[str, int]]

_TYPE = "type.googleapis.com/envoy.extensions."
_NO_LIMITS = {"thresholds": [dict.fromkeys(("max_connections", "max_pending_requests", "max_requests"), 40_000)]}


def picking_config(host: str, port: int, pickers: Addresses, tls: bool) -> Json:
    processor = {
        "@type": _TYPE + "filters.http.ext_proc.v3.ExternalProcessor",
        "grpc_service": {"envoy_grpc": {"cluster_name": "picker"}},
        # With response bodies off no token crosses the picker. Asking for trailers keeps the stream open to the end.
        "processing_mode": {
            "request_body_mode": "FULL_DUPLEX_STREAMED",
            "request_trailer_mode": "SEND",
            "response_body_mode": "NONE",
            "response_trailer_mode": "SEND",
        },
        "message_timeout": "60s",
    }
    picker = _cluster("picker", {"explicit_http_config": {"http2_protocol_options": {}}}, pickers)
    if tls:
        context = {"@type": _TYPE + "transport_sockets.tls.v3.UpstreamTlsContext"}
        alpn = {"common_tls_context": {"alpn_protocols": ["h2"]}}
        picker["transport_socket"] = {"name": "tls", "typed_config": context | alpn}
    engines = _engines([]) | {
        "type": "ORIGINAL_DST",
        "lb_policy": "CLUSTER_PROVIDED",
        "original_dst_lb_config": {"use_http_header": True, "http_header_name": DESTINATION},
    }
    # Envoy dials whatever this header names, so only the picker may set it.
    drop = {
        "@type": _TYPE + "filters.http.header_mutation.v3.HeaderMutation",
        "mutations": {"request_mutations": [{"remove": DESTINATION}]},
    }
    filters = [{"name": "drop_destination", "typed_config": drop}, {"name": "ext_proc", "typed_config": processor}]
    return _config(host, port, filters, [picker, engines])


def round_robin_config(host: str, port: int, engines: Addresses) -> Json:
    return _config(host, port, [], [_engines(engines)])


def _config(host: str, port: int, filters: list[Json], clusters: list[Json]) -> Json:
    route = {"match": {"prefix": "/"}, "route": {"cluster": "engines", "timeout": "0s"}}
    manager = {
        "@type": _TYPE + "filters.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": "kvpick",
        "stream_idle_timeout": "3600s",
        # Older releases of nginx proxy with it by default.
        "http_protocol_options": {"accept_http_10": True, "default_host_for_http_10": "kvpick"},
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
        "http_filters": [
            *filters,
            {"name": "router", "typed_config": {"@type": _TYPE + "filters.http.router.v3.Router"}},
        ],
    }
    listener = {
        "name": "front",
        "address": {"socket_address": {"address": host, "port_value": port, "ipv4_compat": host == "::"}},
        "enable_reuse_port": False,
        "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}],
    }
    return {"static_resources": {"listeners": [listener], "clusters": clusters}}


def _engines(addresses: Addresses) -> Json:
    # vLLM closes a connection after five idle seconds. Closing it first avoids sending a request into that race.
    idle = {"common_http_protocol_options": {"idle_timeout": "4s"}}
    return _cluster("engines", {"explicit_http_config": {"http_protocol_options": {}}} | idle, addresses)


def _cluster(name: str, http: Json, addresses: Addresses) -> Json:
    kind = "upstreams.http.v3.HttpProtocolOptions"
    cluster = {
        "name": name,
        "circuit_breakers": _NO_LIMITS,
        "typed_extension_protocol_options": {f"envoy.extensions.{kind}": {"@type": _TYPE + kind, **http}},
    }
    if members := [
        {"endpoint": {"address": {"socket_address": {"address": h, "port_value": p}}}} for h, p in addresses
    ]:
        cluster["load_assignment"] = {"cluster_name": name, "endpoints": [{"lb_endpoints": members}]}
    return cluster
