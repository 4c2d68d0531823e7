import pytest

from tests.support.chart import install
from tests.support.kube import Namespace, running_cluster
from tests.support.site import POOL, Site


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """It has only the InferencePool CRD to begin with."""
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
async def namespace(cluster):
    return await Namespace(cluster).create()


@pytest.fixture
async def site(rig, namespace):
    site = Site(rig, namespace)
    await install(namespace, POOL, "--set=pool.create=false,redis.enabled=false")
    await namespace.pool(POOL, site.port)
    return site
