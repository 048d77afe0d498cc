import pytest

from tests.support import pipelines


@pytest.fixture(params=["wan", "flux"])
def job(request):
    return getattr(pipelines, request.param)()
