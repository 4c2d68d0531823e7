import pytest

from tests.support.redis import start_redis


@pytest.fixture
async def redis(rig, tmp_path, request):
    return await start_redis(rig, tmp_path, getattr(request, "param", "redis"))
