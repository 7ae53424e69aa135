import numpy as np
import pytest
from support.gpu_tools import check_op, floats

import texelrt

MICROSOFT = {"domain": "com.microsoft"}


def several(count, *shape):
    return [floats(*shape, seed=seed) for seed in range(count)]


def test_causal_attention_with_shared_heads_is_one_kernel(config):
    q, (k, v) = floats(1, 5, 32), several(2, 1, 5, 16)
    options = {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1, "opset": 23}
    stats = check_op(config, "Attention", q, k, v, **options)
    assert stats.dispatches == 1 or config["backend"] == "gl" or "storage" in config


def test_a_query_with_no_key_gives_zeros_and_a_nan_stays(config):
    q, k, v = several(3, 1, 1, 3, 4)
    q[0, 0, 2, 0] = np.nan
    mask = np.array([[0, 0, 0], [0, 1, 0], [1, 1, 1]], bool)
    want = np.float32([[[[0] * 4, v[0, 0, 1], [np.nan] * 4]]])
    check_op(config, "Attention", q, k, v, mask, opset=23, want=[want])


@pytest.mark.parametrize(
    "mask", [np.int32([3, 2]), np.int32([3, 3, 1, 0]), np.int32([[1, 1, 0], [0, 1, 1]])]
)
def test_packed_attention(mask):
    inputs = floats(2, 3, 8), floats(8, 24) / 3, floats(24), mask
    check_op({}, "Attention", *inputs, fixed=[1, 2], num_heads=2, **MICROSOFT)


def test_packed_attention_with_a_past():
    inputs = floats(1, 3, 8), floats(8, 24) / 3, floats(24), None, floats(2, 1, 2, 2, 4)
    check_op({}, "Attention", *inputs, outputs=2, num_heads=2, unidirectional=1, **MICROSOFT)


def test_multi_head_attention():
    inputs = *several(3, 2, 3, 8), floats(24), np.int32([[1, 0, 1, 1, 1], [1] * 5])
    inputs += floats(1, 2, 3, 5), *several(2, 2, 2, 2, 4)
    options = {"num_heads": 2, "unidirectional": 1, **MICROSOFT}
    check_op({}, "MultiHeadAttention", *inputs, outputs=3, **options)


def test_multi_head_attention_on_keys_in_heads():
    inputs = floats(1, 3, 8), *several(2, 1, 2, 5, 4), floats(24)
    check_op({}, "MultiHeadAttention", *inputs, num_heads=2, scale=0.3, **MICROSOFT)


def grouped(count, past, lasts, total, packed=False):
    batch = len(lasts)
    new = [floats(batch, count, 64), *several(2, batch, count, 32)]
    new = [np.concatenate(new, 2), None, None] if packed else new
    caches = several(2, batch, 2, past, 16)
    for cache in caches:
        for row, last in zip(cache, lasts, strict=True):
            row[:, max(0, last + 1 - count) :] = 0
    return *new, *caches, np.int32(lasts), np.int32(total), *several(2, 9, 8)


GROUPED = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3, **MICROSOFT}


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        (grouped(3, 0, [2], 3, packed=True), {"rotary_interleaved": 1}),
        (grouped(1, 4, [4, 2], 5), {"softcap": 2.0}),
        (grouped(2, 8, [5], 6), {"local_window_size": 3}),
        ((*grouped(3, 0, [2], 3), None, None, 3 * floats(4)), {"local_window_size": 2}),
        (grouped(1, 4, [4, 2], 5), {"smooth_softmax": 1}),
    ],
    ids=["prompt", "ragged", "window", "sinks", "smooth"],
)
def test_group_query_attention(inputs, options):
    check_op({}, "GroupQueryAttention", *inputs, **GROUPED, **options)


def test_a_length_past_the_cache_is_an_error():
    with pytest.raises(texelrt.TexelError, match="seqlens_k is out of range"):
        check_op({}, "GroupQueryAttention", *grouped(1, 4, [7], 5), **GROUPED)


@pytest.mark.parametrize(
    ("shape", "positions", "options"),
    [
        ((2, 3, 16), np.int64([2]), {}),
        ((1, 2, 3, 12), np.int64([[4, 0, 1]]), {"rotary_embedding_dim": 8, "num_heads": 2}),
        ((1, 3, 16), np.int64([[4, 0, 1]]), {"interleaved": 1}),
    ],
)
def test_rotary_embedding(shape, positions, options):
    inputs = floats(*shape), positions, *several(2, 6, 4)
    check_op({}, "RotaryEmbedding", *inputs, **options, **MICROSOFT)
