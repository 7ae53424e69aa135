import numpy as np
import pytest
from support.decoders import SIZES, STYLES, decoder
from support.gpu_tools import expected, open_session, reference, relative_error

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


class Pair:
    """Runs a step on the device and in onnxruntime, each from its own past, and compares them."""

    def __init__(self, style, session, dtype=np.float32):
        self.session, self.peer, self.style = session, reference(decoder(style)), style
        self.dtype, self.tolerance = dtype, 1e-5 if dtype == np.float32 else 1e-2
        self.names = list(llama.empty_cache(SIZES, dtype))
        self.kept = [port.name for port in session.get_outputs()[1:]]

    def start(self, batch):
        shape = batch, SIZES.shared_heads, 0, SIZES.head
        return [[np.zeros(shape, dtype)] * len(self.names) for dtype in (self.dtype, np.float32)]

    def step(self, pasts, ids, padding=0):
        """The last row of the batch is shorter by `padding`."""
        ids = np.array(ids)
        start = pasts[1][0].shape[2]
        mask = np.ones((len(ids), start + ids.shape[1]), np.int64)
        mask[-1, mask.shape[1] - padding :] = 0
        feeds = {"input_ids": ids, "attention_mask": mask}
        if self.style.rotary_nodes:
            places = np.arange(ids.shape[1])[None].repeat(len(ids), 0)
            feeds["position_ids"] = mask.sum(1, keepdims=True) - 1 + places if start else places
        ours, theirs = (feeds | dict(zip(self.names, past, strict=True)) for past in pasts)
        logits, *present = self.session.run(None, ours, on_device=self.kept)
        want, *wanted = self.peer.run(None, theirs)
        real = mask[:, start:] > 0 if not start else slice(None)
        assert relative_error(logits[real], want[real]) < self.tolerance
        self.compare([present, wanted], mask)
        return present, wanted

    def compare(self, pasts, mask=None):
        for got, want in zip(*pasts, strict=True):
            real = 1 if mask is None else mask[:, None, :, None]
            assert relative_error(got.numpy() * real, want * real) < self.tolerance


@pytest.mark.parametrize("name", STYLES)
def test_a_token_takes_few_dispatches_and_a_past_may_be_used_twice(name):
    style, dtype = STYLES[name], np.float16 if name in ("llama", "qwen3") else np.float32
    with open_session(decoder(style, dtype)) as session:
        pair = Pair(style, session, dtype)
        past = pair.step(pair.start(1), [[1, 2, 3]])
        past = pair.step(pair.step(past, [[4]]), [[5]])
        first, second = pair.step(past, [[6]]), pair.step(past, [[7]])
        for each in (past, first, second):
            pair.step(each, [[8]])
            pair.compare(each)
        assert session.stats.dispatches <= 10 + SIZES.layers * (8 if style.head_norms else 6)
        assert session.stats.plans_built == 2


@pytest.mark.parametrize("name", ["qwen2", "positions"])
def test_a_decoder_goes_from_one_row_to_a_padded_batch_and_back(name):
    with open_session(decoder(STYLES[name])) as session:
        pair = Pair(STYLES[name], session)
        for batch, padding in [(1, 0), (2, 0), (2, 2), (1, 1), (1, 0)]:
            past = pair.step(pair.start(batch), [[1, 2, 3, 4], [5, 6, 7, 8]][:batch], padding)
            for token in range(3):
                past = pair.step(past, [[token], [9 + token]][:batch], padding)


def test_a_second_text_needs_no_plan_and_no_recording_however_long_the_first_became():
    with open_session(decoder(STYLES["llama"]), replan=True) as session:
        pair = Pair(STYLES["llama"], session)

        def text(prompt, tokens):
            past = pair.step(pair.start(1), [list(range(prompt))])
            for token in range(tokens):
                past = pair.step(past, [[token]])
                assert session._context.replanner.job is None
            return session.stats.plans_built, session.stats.recordings

        assert text(4, 40) == text(3, 40) == (2, 2)
