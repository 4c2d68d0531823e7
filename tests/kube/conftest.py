import pytest

from tests.support.kube import Namespace, running_cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """It has only the InferencePool CRD to begin with."""
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
async def namespace(cluster):
    return await Namespace(cluster).create()
