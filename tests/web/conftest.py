import pytest
from support.web_tools import BACKENDS, open_site


@pytest.fixture(scope="session")
def shared_site(tmp_path_factory):
    with open_site(tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture
def site(shared_site):
    """A blank page on a server for exports."""
    shared_site.reset()
    return shared_site


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param
