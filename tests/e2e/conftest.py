import pytest


@pytest.fixture(params=[0, 2], ids=["one-process", "workers"])
def workers(request):
    return request.param
