import pytest

from tests.support import pipelines


@pytest.fixture(params=["wan", pytest.param("flux", marks=pytest.mark.full)])
def job(request):
    return getattr(pipelines, request.param)()
