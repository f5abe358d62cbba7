import pytest

from tests.running import BACKENDS


@pytest.fixture(params=list(BACKENDS))
def backend(request):
    return request.param
