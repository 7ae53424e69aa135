"""What we know of each maker's GPUs beyond their limits. No other file tests for a vendor.

Where a figure is uncertain it is the small one: a spilled register or a reset GPU costs far more
than a small tile does. The sources are:

[anv]   Mesa's Intel driver and compiler, src/intel, and what they report for each GPU
[radv]  Mesa's AMD driver, src/amd, and AMD's RDNA Performance Guide
[ggml]  ggml-vulkan.cpp, and llama.cpp's issues 5237, 11074, 14001 and 26213
[ncnn]  ncnn's src/gpu.cpp
[apple] Apple's Metal Feature Set Tables, and Mesa's src/asahi/compiler/agx_performance.c
[arm]   Arm's GPU Best Practices Developer Guide, and Mesa's src/panfrost
[qcom]  Qualcomm's Adreno OpenCL programming guide, and Mesa's src/freedreno
[v3d]   Mesa's src/broadcom
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace

from texelrt.kernels.kernel import Capabilities

AMD, APPLE, ARM, BROADCOM = 0x1002, 0x106B, 0x13B5, 0x14E4
INTEL, NVIDIA, QUALCOMM = 0x8086, 0x10DE, 0x5143
MESA_AMD, MESA_INTEL, MOLTENVK = 3, 6, 14  # values of VkDriverId


@dataclass(frozen=True)
class Report:
    """What a driver says of its device. Zero is unknown."""

    vendor: int
    kind: str  # as in `Device`
    name: str = ""
    driver: int = 0  # a VkDriverId
    subgroups: tuple[int, int] = (0, 0)  # the least and the greatest size
    cores: int = 0
    vector_registers: int = 0  # AMD's vgprsPerSimd
    mixed_dot_products: bool = False  # whether those of signed by unsigned bytes are accelerated


@dataclass(frozen=True)
class Facts:
    """The defaults suit a GPU that we know nothing about. `Capabilities` explains most of them."""

    subgroups: tuple[int, int] = (4, 128)  # for an API that does not say; these are WebGPU's bounds
    preferred_subgroup: int = 32
    registers: int = 64
    shared_bytes: int = 2**16  # the most that is worth using
    shared_per_invocation: int = 256
    unrolls: bool = False
    moves_cheaply: bool = False
    slow_casts: bool = False
    real_matrices: bool = True
    quads: bool = False  # whether its matrices are likely to lie as `kernels/quads.py` needs
    reports_spills: bool = True
    no_contraction: bool = True  # whether SPIR-V's decoration is the way to keep the order of sums
    subgroup_barriers: bool = True
    parallelism: int = 8
    counts_cores: bool = False
    strength: int = 2

    def applied(self, limits: Capabilities) -> Capabilities:
        return replace(
            limits,
            shared_bytes=min(limits.shared_bytes, self.shared_bytes),
            matrix=limits.matrix if self.real_matrices else None,
            registers=self.registers,
            shared_per_invocation=self.shared_per_invocation,
            unrolls=self.unrolls,
            moves_cheaply=self.moves_cheaply,
            slow_casts=self.slow_casts,
            parallelism=self.parallelism,
            counts_cores=self.counts_cores,
            strength=self.strength,
        )


def _nvidia(report: Report, facts: Facts) -> Facts:
    # The CUDA programming guide's limits, which every GPU since Maxwell has. The driver's
    # statistics name no spills.
    return replace(
        facts,
        subgroups=(32, 32),
        registers=255,
        shared_per_invocation=2048,
        unrolls=True,
        moves_cheaply=True,
        slow_casts=True,
        quads=True,
        reports_spills=False,
    )


def _amd(report: Report, facts: Facts) -> Facts:
    # Three waves on each of a core's four SIMDs share its registers and its 64 KiB. GCN, which has
    # only waves of 64, has 256 registers to a SIMD; RDNA has twice as many or more. [radv]
    rdna = report.vector_registers > 256 or report.subgroups[0] == 32
    return replace(
        facts,
        subgroups=(32, 64),
        registers=160 if rdna else 84,
        shared_per_invocation=168 if rdna else 84,
        # AMD's own drivers offer matrices on every card. Only RDNA 3 and later have the units, and
        # with them came dot products of mixed sign. [ggml]
        real_matrices=report.driver == MESA_AMD or report.mixed_dot_products,
    )


def _intel(report: Report, facts: Facts) -> Facts:
    # A thread has 128 registers, each as wide as the narrowest subgroup: 8, or 16 since Xe2. The
    # driver offers matrices on every GPU. Before Xe2 only Arc's cards have the units, and there
    # loading them costs about as much as they save. Mesa 25.0 loads a matrix an element at a time,
    # which leaves no registers for sums. [anv] [ggml]
    least = report.subgroups[0] or 8
    return replace(
        facts,
        subgroups=(8, 32),
        preferred_subgroup=least,
        registers=104,  # the rest hold addresses, and the data of messages
        shared_per_invocation=512,
        real_matrices=least >= 16 and report.driver != MESA_INTEL,
    )


def _apple(report: Report, facts: Facts) -> Facts:
    # A core runs its full 1,024 invocations with up to 52 registers each, and 384 with the most,
    # which is 128. The least, an M1, has 7 cores. [apple]
    return replace(facts, subgroups=(32, 32), registers=104, parallelism=16, strength=7)


def _arm(report: Report, facts: Facts) -> Facts:
    # Warps are 4 or 8 wide on Bifrost, and 16 since Valhall. An invocation has at most 64
    # registers, and shared memory is ordinary cached memory. [arm] [ncnn]
    return replace(facts, subgroups=(4, 16), preferred_subgroup=16, shared_bytes=2**14)


def _qualcomm(report: Report, facts: Facts) -> Facts:
    # Waves are 64 or 128 wide, and 32 KiB is shared by all of a core's workgroups. [qcom] [ncnn]
    return replace(facts, subgroups=(16, 128), preferred_subgroup=64, shared_bytes=2**14)


def _broadcom(report: Report, facts: Facts) -> Facts:
    # A Raspberry Pi has 16 lanes, and 64 registers that two or four threads share. Its compiler
    # runs out of memory on unrolled loops. [v3d] [ggml]
    return replace(facts, subgroups=(16, 16), registers=32, parallelism=2, strength=1)


_VENDORS: dict[int, Callable[[Report, Facts], Facts]] = {
    AMD: _amd,
    APPLE: _apple,
    ARM: _arm,
    BROADCOM: _broadcom,
    INTEL: _intel,
    NVIDIA: _nvidia,
    QUALCOMM: _qualcomm,
}


def facts_of(report: Report) -> Facts:
    # MoltenVK turns that decoration into calls of functions that it forbids Metal to optimize.
    facts = Facts(no_contraction=report.driver != MOLTENVK)
    if report.kind == "software":
        cores = os.cpu_count() or 1
        # lavapipe takes a subgroup's barrier for the workgroup's, and so falls out of step.
        roomy = replace(_nvidia(report, facts), subgroup_barriers=False)
        return _with_cores(replace(roomy, subgroups=facts.subgroups), cores)
    if report.kind == "discrete":
        facts = replace(facts, parallelism=64, strength=12)
    # Metal gives no vendor.
    vendor = APPLE if report.name.startswith("Apple") else report.vendor
    if vendor in _VENDORS:
        facts = _VENDORS[vendor](report, facts)
    return _with_cores(facts, report.cores) if report.cores else facts


def _with_cores(facts: Facts, cores: int) -> Facts:
    return replace(facts, parallelism=cores, counts_cores=True, strength=cores)
