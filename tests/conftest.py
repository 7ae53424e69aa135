import pytest
from gpu_tools import CONFIGS


@pytest.fixture(params=CONFIGS)
def config(request):
    """Session options for each back end and layout. Select one with `-k`."""
    return CONFIGS[request.param]


@pytest.fixture(autouse=True, scope="session")
def no_disk_cache():
    """Counts of compiled shaders must not depend on earlier runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEXELRT_CACHE_DIR", "")
        yield
