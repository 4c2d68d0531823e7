"""Edits that make our Envoy configuration behave as other gateways do."""

from extproc.gateway.messages import DESTINATION
from tests.support.rig import processor_of

_TYPE = "type.googleapis.com/envoy.extensions."


def with_trailers(config):
    processor_of(config)[0]["http_protocol_options"] = {"enable_trailers": True}
    for cluster in config["static_resources"]["clusters"][1:]:
        (options,) = cluster["typed_extension_protocol_options"].values()
        options["explicit_http_config"]["http_protocol_options"]["enable_trailers"] = True


def without(name):
    def edit(config):
        manager, _ = processor_of(config)
        manager["http_filters"] = [each for each in manager["http_filters"] if each["name"] != name]

    return edit


def by_metadata(engines):
    """Route as Istio does, on metadata alone, and pass the request's `subset` header on as a subset hint."""

    def key(name):
        return {"key": "envoy.lb", "path": [{"key": name}]}

    def policy(name, kind, **fields):
        typed = {"@type": f"{_TYPE}load_balancing_policies.{name}.v3.{kind}", **fields}
        return {"policies": [{"typed_extension_config": {"name": name, "typed_config": typed}}]}

    def edit(config):
        without("drop_destination")(config)
        manager, processor = processor_of(config)
        del processor["response_attributes"]
        processor["metadata_options"] = {
            "forwarding_namespaces": {"untyped": ["envoy.lb", "envoy.lb.subset_hint"]},
            "receiving_namespaces": {"untyped": ["envoy.lb"]},
        }
        hint = {"metadata_namespace": "envoy.lb.subset_hint", "key": f"{DESTINATION}-subset"}
        rules = {"request_rules": [{"header": "subset", "on_header_present": hint}]}
        typed = {"@type": _TYPE + "filters.http.header_to_metadata.v3.Config", **rules}
        manager["http_filters"].insert(0, {"name": "hint", "typed_config": typed})
        route = manager["route_config"]["virtual_hosts"][0]["routes"][-1]["route"]
        route["retry_policy"] = {"retry_on": "connect-failure", "num_retries": 2}
        addresses = [{"address": engine.config.host, "port_value": engine.port} for engine in engines]
        members = [{"endpoint": {"address": {"socket_address": address}}} for address in addresses]
        config["static_resources"]["clusters"][1] = {
            "name": "engines",
            "load_assignment": {"cluster_name": "engines", "endpoints": [{"lb_endpoints": members}]},
            "load_balancing_policy": policy(
                "override_host",
                "OverrideHost",
                override_host_sources=[{"metadata": key(DESTINATION)}],
                selected_host_key=key(f"{DESTINATION}-served"),
                fallback_policy=policy("round_robin", "RoundRobin"),
            ),
        }

    return edit


def with_metadata_in_response(config):
    """Show the client what the picker put in `envoy.lb`."""
    manager, processor = processor_of(config)
    processor["metadata_options"] = {"receiving_namespaces": {"untyped": ["envoy.lb"]}}
    header = {"key": "metadata", "value": "%DYNAMIC_METADATA(envoy.lb)%"}
    manager["route_config"]["response_headers_to_add"] = [{"header": header}]


def by_header(config):
    """Route as Envoy AI Gateway does: on the header alone, with no retry, and with no word of who served."""
    without("drop_destination")(config)
    manager, processor = processor_of(config)
    del processor["response_attributes"]
    manager["route_config"]["virtual_hosts"][0]["routes"][-1]["route"] = {"cluster": "engines-0", "timeout": "0s"}
