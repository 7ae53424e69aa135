"""Capabilities of devices that we do not have, and a check that plans stay within them."""

from dataclasses import replace

from support.gpu_tools import open_session
from support.simulator import simulate
from texelrt.backends import facts
from texelrt.kernels.kernel import Capabilities, Quads
from texelrt.shader.ir import width
from texelrt.web.export import WEBGPU

_LEAST = Capabilities(half_storage=False)
_DESKTOP = Capabilities(1024, 32768, 24, 2**31, parallelism=32, registers=255, unrolls=True)
_DESKTOP = replace(_DESKTOP, shared_per_invocation=2048)
PROFILES = {
    "least": _LEAST,  # what Vulkan promises, with no f16
    "cramped": replace(_LEAST, binding_bytes=4096),  # so that small tensors are cut into pieces
    "webgpu": Capabilities(256, bindings=8),
    "export": WEBGPU,
    "pi": Capabilities(256, bindings=8, subgroup=16, parallelism=2),
    "subgroups4": Capabilities(subgroup=4),
    "subgroups128": replace(_DESKTOP, subgroup=128, shared_bytes=16384),
    "matrix8": replace(_DESKTOP, subgroup=8, matrix=(8, 8, 16)),
    "matrix32": replace(
        _DESKTOP, subgroup=32, matrix=(16, 16, 16), half_sums=True, parallelism=132
    ),
    "matrix64": replace(_DESKTOP, subgroup=64, matrix=(16, 16, 16), shared_bytes=65536),
}


def _device(vendor, kind, subgroups, invocations=1024, shared=65536, matrix=None, **report):
    known = facts.facts_of(facts.Report(vendor, kind, subgroups=subgroups, **report))
    size = min(max(known.preferred_subgroup, subgroups[0]), subgroups[1])
    limits = Capabilities(invocations, shared, 24, 2**31, subgroup=size, matrix=matrix)
    return known.applied(replace(limits, half_sums=vendor != facts.INTEL, rounds_halves=True))


def _amd(kind, subgroups, cores, registers, matrix=None):
    report = {"driver": facts.MESA_AMD, "cores": cores, "vector_registers": registers}
    return _device(facts.AMD, kind, subgroups, matrix=matrix, **report)


_H100 = _device(facts.NVIDIA, "discrete", (32, 32), 1024, 49152, (16, 16, 16), cores=132)
# AMD's and Intel's are as Mesa 25.0 reports them. The others are from their makers' tables.
DEVICES = {
    "skl": _device(facts.INTEL, "integrated", (8, 32), 448, matrix=(8, 8, 16)),
    "tgl": _device(facts.INTEL, "integrated", (8, 32), 512, matrix=(8, 8, 16)),
    "mtl": _device(facts.INTEL, "integrated", (8, 32), 896, matrix=(8, 8, 16)),
    "dg2": _device(facts.INTEL, "discrete", (8, 32), 896, matrix=(8, 8, 16)),
    # As under Intel's own driver: under Mesa's, its matrices are not used.
    "bmg": _device(facts.INTEL, "discrete", (16, 32), matrix=(8, 16, 16)),
    "polaris10": replace(_amd("discrete", (64, 64), 36, 256), rounds_halves=False),
    "renoir": _amd("integrated", (64, 64), 7, 256),
    "navi21": _amd("discrete", (32, 64), 80, 512),
    "navi31": _amd("discrete", (32, 64), 96, 768, (16, 16, 16)),
    "h100": replace(_H100, quads=Quads(*[(0, 1, 2, 3)] * 3)),
    # As under drivers that order a matrix's components otherwise.
    "h100 reordered": replace(_H100, quads=Quads((0, 2, 1, 3), (1, 0, 3, 2), (3, 0, 1, 2))),
    "h100 unknown layout": _H100,
    "apple": _device(facts.APPLE, "integrated", (32, 32), shared=32768),
    "mali": _device(facts.ARM, "integrated", (16, 16), 512, 32768),
    "bifrost": _device(facts.ARM, "integrated", (4, 4), 384, 32768),
    "browser": Capabilities(256, bindings=8),
    "intel webgpu": replace(Capabilities(256, bindings=8), subgroup=8, subgroups_vary=True),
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
