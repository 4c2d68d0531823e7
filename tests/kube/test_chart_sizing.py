"""What the chart makes of `workers`: the flag, the resources, the gateway's connections and the autoscaler."""

import pytest
import yaml

from tests.support import ROOT
from tests.support.chart import rendered


async def picker_of(*values):
    (deployment,) = (await rendered("redis.enabled=false", *values))["Deployment"]
    (picker,) = deployment["spec"]["template"]["spec"]["containers"]
    return picker


@pytest.mark.parametrize(
    ("values", "flags"),
    [
        ("workers=0", []),
        ("workers=null", []),
        ("workers=4", ["--workers=4"]),
        ("workers=auto,resources.limits.cpu=3", ["--workers=auto"]),
    ],
)
async def test_workers_become_the_flag(values, flags):
    assert [each for each in (await picker_of(values))["args"] if each.startswith("--workers")] == flags


@pytest.mark.parametrize(
    ("values", "requests"),
    [
        ("workers=0", {"cpu": 1, "memory": "2Gi"}),
        ("workers=4", {"cpu": 5, "memory": "4096Mi"}),
        ("workers=4,resources.requests.cpu=1000m", {"cpu": "1000m", "memory": "4096Mi"}),
        ("workers=4,resources.requests.memory=9Gi", {"cpu": 5, "memory": "9Gi"}),
        ("workers=4,resources.requests.cpu=null", {"memory": "4096Mi"}),
        ("workers=4,resources=null", None),
        ("workers=4,resources.limits.cpu=2500m,resources.limits.memory=3G", {"cpu": "2500m", "memory": "3G"}),
        ("workers=4,resources.limits.cpu=8,resources.limits.memory=8Gi", {"cpu": 5, "memory": "4096Mi"}),
        ("workers=auto,resources.limits.cpu=500m,resources.requests.cpu=200m", {"cpu": "200m", "memory": "2Gi"}),
        ("workers=auto,resources.limits.cpu=3500m", {"cpu": 3, "memory": "3072Mi"}),
        ("workers=auto,resources.limits.cpu=64", {"cpu": 17, "memory": "10240Mi"}),
    ],
)
async def test_requests_follow_the_workers_unless_they_are_given(values, requests):
    resources = (await picker_of(values))["resources"]
    assert resources.get("requests") == requests
    assert ("limits" in resources) == ("limits" in values)


async def test_istio_opens_several_connections_to_workers():
    async def policies(*values):
        rules = (await rendered("provider=istio", *values))["DestinationRule"]
        return [each for rule in rules for each in rule["spec"]["trafficPolicy"]["portLevelSettings"]]

    spread = {"port": {"number": 9002}, "connectionPool": {"http": {"maxConcurrentStreams": 32}}}
    (plain,) = await policies()
    assert "connectionPool" not in plain
    assert await policies("workers=2") == [plain | spread]
    assert await policies("workers=2,tls.enabled=false") == [spread]


@pytest.mark.parametrize(
    ("values", "follows_wait"),
    [
        ("workers=0", False),
        ("workers=0,autoscaling.wait.source=adapter", True),
        ("workers=2", True),
        ("workers=2,autoscaling.wait=null", True),
        ("workers=2,autoscaling.wait.source=none", False),
    ],
)
async def test_the_autoscaler_needs_the_adapter_only_with_workers_or_on_request(values, follows_wait):
    (rule,) = yaml.safe_load((ROOT / "examples/prometheus-adapter.yaml").read_text())["rules"]["custom"]
    wait = {"metric": {"name": rule["name"]["as"]}, "target": {"type": "AverageValue", "averageValue": "50m"}}
    (autoscaler,) = (await rendered("autoscaling.enabled=true", values))["HorizontalPodAutoscaler"]
    cpu, *others = autoscaler["spec"]["metrics"]
    assert cpu["containerResource"]["name"] == "cpu"
    assert [each["pods"] for each in others] == [wait] * follows_wait


async def test_keda_replaces_the_autoscaler():
    wait = "source=keda", "prometheusAddress=http://prometheus:9090", "targetMilliseconds=125"
    objects = await rendered("autoscaling.enabled=true", *(f"autoscaling.wait.{each}" for each in wait))
    assert objects["HorizontalPodAutoscaler"] == []
    (scaled,) = objects["ScaledObject"]
    assert (scaled["spec"]["minReplicaCount"], scaled["spec"]["maxReplicaCount"]) == (2, 4)
    cpu, prometheus = (each["metadata"] for each in scaled["spec"]["triggers"])
    assert (cpu["value"], prometheus["threshold"]) == ("70", "0.125")
