import numpy as np
from support.gpu_tools import expected, open_session, relative_error

from benchmarks import llama


def test_decoding_builds_one_plan_with_attention_fused():
    sizes = llama.Sizes(2, 32, 48, heads=2, shared_heads=1, vocabulary=64, positions=40)
    model = llama.to_onnx(sizes, llama.seeded_weights(sizes), np.float32)
    cache = llama.empty_cache(sizes, np.float32)

    def feeds(start, end):
        ids = np.arange(start, end)[None]
        return {"input_ids": ids, "attention_mask": np.ones((1, end), np.int64), **cache}

    want = expected(model, feeds(0, 40))[0]
    with open_session(model) as session:
        kept = [port.name for port in session.get_outputs()[1:]]
        for start, end in zip([0, *range(3, 40)], range(3, 41), strict=True):
            given = feeds(start, end)
            logits, *present = session.run(None, given, on_device=kept)
            cache = dict(zip(cache, present, strict=True))
            assert relative_error(logits, want[:, start:end]) < 1e-5
        assert session.stats.plans_built == 2
        keys = [kernel.key for kernel in session.profile(given).kernels]
    assert sum(key.startswith("attention_") and "_join_" not in key for key in keys) == sizes.layers
