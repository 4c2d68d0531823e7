import pytest
from hypothesis import HealthCheck, settings

from extproc.sim import write_demo_model
from extproc.tokenization.files import load_tokenizer
from tests.support import SMOL
from tests.support.rig import Rig

settings.register_profile(
    "quick", max_examples=200, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=10_000, derandomize=False)


@pytest.fixture(scope="session")
def demo_model(tmp_path_factory):
    return str(write_demo_model(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="session")
def smol():
    return load_tokenizer(SMOL)


@pytest.fixture
def workers():
    """The worker processes of each replica that the rig starts. The end-to-end tests override this."""
    return 0


@pytest.fixture
async def rig(demo_model, workers):
    async with Rig(demo_model, workers) as rig:
        yield rig
