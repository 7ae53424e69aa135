import pytest
from support.gpu_tools import CONFIGS


@pytest.fixture(params=["vulkan", "webgpu", "gl"])
def config(request):
    """One layout for each back end: what these tests look at does not depend on the layout."""
    return CONFIGS[request.param]
