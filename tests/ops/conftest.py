import pytest


@pytest.fixture(params=["vulkan", "webgpu", "gl"])
def language(request):
    """Session options for each shader language, for arithmetic that no layout changes."""
    return {"backend": request.param}
