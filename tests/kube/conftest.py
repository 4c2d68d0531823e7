import json

import pytest

from tests.support import ROOT
from tests.support.chart import install
from tests.support.kube import Namespace, running_cluster
from tests.support.site import POOL, Site


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """It has only the InferencePool CRD to begin with."""
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def vendor_kinds(cluster):
    cluster.install(ROOT / "tests/data/crds/vendors.yaml")


@pytest.fixture
def values(tmp_path):
    """Gives Helm values in a file, where numbers are floats, unlike those of --set."""

    def flag(**given):
        (tmp_path / "values.json").write_text(json.dumps(given))
        return f"--values={tmp_path}/values.json"

    return flag


@pytest.fixture
async def namespace(cluster):
    return await Namespace(cluster).create()


@pytest.fixture
async def site(rig, namespace):
    site = Site(rig, namespace)
    await install(namespace, POOL, "--set=pool.create=false,redis.enabled=false")
    await namespace.pool(POOL, site.port)
    return site
