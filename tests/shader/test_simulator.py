"""The simulated device must catch the faults that other tests rely on it to catch."""

import numpy as np
import pytest
from support.simulator import POISON, dispatch

from texelrt.shader.builder import Builder


def reverse_through_shared_memory(barrier=True, shift=0):
    b = Builder(8)
    me, shared = b.builtin("local_index"), b.shared("u32", 8)
    b.store(shared, me, me.bitcast("u32"))
    if barrier:
        b.barrier()
    b.store(b.buffer(True), me + shift, b.load(shared, b.const(7, "i32") - me))
    out = np.full(9, POISON, np.uint32)
    dispatch(b.finish("reverse", 0), [out], [], (1, 1))
    return out.tolist()


def test_a_sound_shader_runs():
    assert reverse_through_shared_memory() == [7, 6, 5, 4, 3, 2, 1, 0, POISON]


def test_a_missing_barrier_is_caught():
    with pytest.raises(AssertionError, match="a missing barrier"):
        reverse_through_shared_memory(barrier=False)


@pytest.mark.parametrize("shift", [-1, 2])
def test_a_write_outside_the_tensor_is_caught(shift):
    with pytest.raises(AssertionError, match="outside"):
        reverse_through_shared_memory(shift=shift)
