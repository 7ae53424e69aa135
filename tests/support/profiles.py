"""Capabilities of devices that we do not have, and a check that plans stay within them."""

from dataclasses import replace

from support.gpu_tools import open_session
from support.simulator import simulate
from texelrt.kernels.kernel import Capabilities
from texelrt.shader.ir import width

_LEAST = Capabilities(half_storage=False)
_DESKTOP = Capabilities(1024, 32768, 24, 2**31, parallelism=32)
PROFILES = {
    "least": _LEAST,  # what Vulkan promises, with no f16
    "cramped": replace(_LEAST, binding_bytes=4096),  # so that small tensors are cut into pieces
    "webgpu": Capabilities(256, bindings=8),
    "pi": Capabilities(256, bindings=8, subgroup=16, parallelism=2),
    "subgroups4": Capabilities(subgroup=4),
    "subgroups128": replace(_DESKTOP, subgroup=128, shared_bytes=16384),
    "matrix8": replace(_DESKTOP, subgroup=8, matrix=(8, 8, 16)),
    "matrix32": replace(_DESKTOP, subgroup=32, matrix=(16, 16, 16), parallelism=132),
    "matrix64": replace(_DESKTOP, subgroup=64, matrix=(16, 16, 16), shared_bytes=65536),
}


def assert_within(plan, profile):
    for step in plan.steps:
        shader = step.shader
        shared = [4 * m.length * width(m.type) for m in shader.variables if m.space == "shared"]
        assert shader.workgroup <= profile.invocations, shader.key
        assert sum(shared) <= profile.shared_bytes, shader.key
        assert len(shader.bindings) <= profile.bindings, shader.key
        assert shader.subgroup in (0, profile.subgroup), shader.key
        assert shader.workgroup % (shader.subgroup or 1) == 0, shader.key
        assert 4 * shader.uniforms <= 16384, shader.key
        assert profile.matrix or "matrix_load" not in shader.text, shader.key
        assert profile.half_storage or "= pack_half" not in shader.text, shader.key


def _held_to(session, profile):
    engine = session._context.engine
    load = engine.load

    def checked(plan):
        assert_within(plan, profile)
        return load(plan)

    engine.load = checked
    return session


def simulated(model, profile, **options):
    """A session on a simulated device, which also refuses a tensor larger than its bindings."""
    return _held_to(simulate(open_session(model, **options), profile), profile)


def lowered(model, limits, **options):
    """A session on a real driver, planned as if some of its limits were lower."""
    session = open_session(model, **options)
    target = session._context.engine.target
    target.capabilities = replace(target.capabilities, **limits)
    return session
