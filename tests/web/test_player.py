"""Exported models in Chromium, against onnxruntime."""

import json

import numpy as np
import pytest
from support.gpu_tools import assert_close, expected, floats
from support.graph_tools import parse
from support.small_models import convnet, encoder, sentences

from benchmarks.browser import PageError

LOOK_UP = parse(
    """g (int64[n] at, float[n, 2] x) => (float[n, 2] y) {
        rows = Gather (table, at)
        y = Add (rows, x)
    }""",
    table=np.float32([[0, 1], [2, 3], [4, 5]]),
)
GOOD = "{ at: { data: [2, 0], shape: [2] }, x: { data: [1, 1, 1, 1], shape: [2, 2] } }"
RUN_GOOD = f"async () => [...(await model.run({GOOD})).y.data]"
RIGHT = [5, 6, 1, 2]
COUNT_COMPILES = """() => {
  globalThis.compiles = 0;
  for (const [owner, name] of [
    [GPUDevice.prototype, "createShaderModule"],
    [WebGL2RenderingContext.prototype, "compileShader"],
  ]) {
    const original = owner[name];
    owner[name] = function (...rest) { compiles++; return original.apply(this, rest); };
  }
}"""


def compare(site, model, feeds, **tolerance):
    results = site.run(feeds)
    for port, want in zip(model.graph.output, expected(model, feeds), strict=True):
        assert_close(results[port.name].astype(want.dtype), want, **tolerance)


def open_sizes(model):
    dims = (dim for port in model.graph.input for dim in port.type.tensor_type.shape.dim)
    return list(dict.fromkeys(dim.dim_param for dim in dims if dim.dim_param))


def test_an_encoder_runs_at_any_shape_and_compiles_only_as_it_loads(site, backend):
    model = encoder()
    site.browser.call(COUNT_COMPILES)
    site.open(model, backend, dict(zip(open_sizes(model), [(1, 3), (1, 12)], strict=True)))
    compiled = site.browser.call("() => compiles")
    for shape in [(2, 8), (1, 1), (3, 12), (3, 1), (1, 5), (2, 8)]:
        compare(site, model, sentences(*shape), atol=1e-4)
    assert site.browser.call("() => compiles") == compiled > 0


@pytest.mark.parametrize(("precision", "limit"), [("f32", 1e-4), ("f16", 2e-2)])
def test_a_convolutional_network(site, backend, precision, limit):
    model = convnet()
    site.open(model, backend, dict.fromkeys(open_sizes(model), 6), precision=precision)
    compare(site, model, {"x": floats(6, 3, 6, 6)}, atol=limit)


def test_every_kind_of_input_and_output(site, backend):
    model = parse(
        """g (uint8[n, 3] a, bool[n] b, int64 c, float16[n] d, int16[2, 1, n] e)
            => (uint8[n, 3] a2, bool[n] b2, int64 c2, float16[n] d2, int16[n, 1, 2] e2,
                int64[2] size, float[2] fixed, bool[n] same, float[0] none) {
            a2 = Add (a, a)
            b2 = Not (b)
            c2 = Neg (c)
            d2 = Abs (d)
            e2 = Transpose (e)
            size = Shape (a)
            fixed = Constant <value = float[2] {1, 2}> ()
            same = Identity (b)
            none = Slice (fixed, one, one)
        }""",
        one=np.array([1]),
    )
    site.open(model, backend, {"n": (0, 5)})
    for n in (5, 1, 0):
        feeds = {"a": np.arange(120, 120 + 3 * n, dtype=np.uint8).reshape(n, 3)}
        feeds |= {"b": floats(n) > 0, "c": np.array(2**40 + 1), "d": floats(n).astype("float16")}
        compare(site, model, feeds | {"e": (floats(2, 1, n) * 999).astype("int16")})


@pytest.mark.parametrize("flags", [{"max_texture_size": 8}, {"pack": False}])
def test_textures_that_are_cut_into_pieces_or_unpacked(site, flags):
    model = parse("g (float[n, 5, 7] x) => (float[] y) { y = MatMul (x, w) }", w=floats(7, 11))
    site.open(model, "webgl", {"n": (1, 4)}, **flags)
    for n in (1, 3, 4):
        compare(site, model, {"x": floats(n, 5, 7)})


def test_a_size_that_is_computed_in_floats(site, backend):
    text = "g (float[1, 1, h, 4] x) => (float[] y) { y = Resize (x, , scales) }"
    model = parse(text, scales=np.float32([1, 1, 1.7, 1]))
    site.open(model, backend, {"h": range(2, 30, 3)})
    for h in (2, 11, 29):
        compare(site, model, {"x": floats(1, 1, h, 4)})
    with pytest.raises(PageError, match="2..29 in steps of 3"):
        site.run({"x": floats(1, 1, 3, 4)})


def test_random_numbers_differ_from_run_to_run(site, backend):
    site.open(parse("g () => (float[99] y) { y = RandomUniform <shape = [99]> () }"), backend)
    first, second = site.run({})["y"], site.run({})["y"]
    assert (first != second).all() and 0.3 < first.mean() < 0.7


def test_bad_inputs_are_named_and_change_nothing(site, backend):
    site.open(LOOK_UP, backend, {"n": (1, 4)})
    for change, message in [
        ("ids: good.at", 'no input "ids"; it has "at", "x"'),
        ("x: undefined", '"x" is { data, shape }'),
        ("at: { data: [0.5, 1], shape: [2] }", "int64, which cannot hold 0.5"),
        ("at: { data: ['1', 1], shape: [2] }", "cannot hold a value of the type string"),
        ("x: { data: [1e40, 1, 1, 1], shape: [2, 2] }", "float32, which cannot hold 1e"),
        ("at: { data: [0, 1], shape: [1, 2] }", r"takes the shape \[n\], not \[1,2\]"),
        ("at: { data: [0, 1] }", "none was given"),
        ("at: { data: [0], shape: [2] }", "has 1 values"),
        ("at: { data: [0], shape: [1] }", '"n" is 2 in the input "x", but was 1'),
        ("at: { data: Array(5).fill(0), shape: [5] }", "outside the range 1..4"),
        ("at: { data: [0, 3], shape: [2] }", "out of range.*Gather"),
    ]:
        with pytest.raises(PageError, match=f"^InputError: .*{message}"):
            site.browser.call(f"(good = {GOOD}) => model.run({{ ...good, {change} }})")
    assert site.browser.call(RUN_GOOD) == RIGHT


def test_a_value_too_large_for_f16_is_no_silent_infinity(site):
    text = "g (float[8, 16] x) => (float[] y) { a = MatMul (x, up)\n y = MatMul (a, down) }"
    model = parse(text, up=np.eye(16, dtype="f") * 1024, down=np.eye(16, dtype="f") / 1024)
    site.open(model, "webgpu", precision="f16")
    compare(site, model, {"x": np.ones((8, 16), "f")})
    with pytest.raises(PageError, match="too large for f16; export the model in f32"):
        site.run({"x": np.full((8, 16), 128, "f")})


def test_calls_that_overlap_take_turns(site, backend):
    site.open(LOOK_UP, backend, {"n": (1, 4)})
    results = site.browser.call("""async () => {
      const x = new Float32Array(8);
      const runs = [1, 4, 3, 2].map((n) => model.run({
        at: { data: Array(n).fill(n === 3 ? 9 : 1), shape: [n] },
        x: { data: x.fill(n).subarray(0, 2 * n), shape: [n, 2] },
      }));
      model.dispose();
      runs.push(model.run({}));
      const ends = await Promise.allSettled(runs);
      return ends.map((end) => end.reason?.name ?? [...end.value.y.data]);
    }""")
    assert results == [[3, 4], [6, 7] * 4, "InputError", [4, 5] * 2, "ModelError"]


def test_it_works_in_a_worker(site, backend):
    folder = site.export(LOOK_UP, {"n": (1, 4)})
    (folder / "worker.js").write_text(f"""import {{ load }} from "./texelrt.js";
        const model = await load("./model.json", {{ backend: "{backend}" }});
        postMessage(await ({RUN_GOOD})());""")
    start = """(url) => new Promise((resolve, reject) => Object.assign(
      new Worker(url, { type: "module" }),
      { onmessage: (x) => resolve(x.data), onerror: reject }))"""
    assert site.browser.call(start, f"{folder.name}/worker.js") == RIGHT


def test_a_lost_device_is_named(site, backend):
    site.browser.call("""() => {
      const request = GPUAdapter.prototype.requestDevice;
      const get = OffscreenCanvas.prototype.getContext;
      GPUAdapter.prototype.requestDevice = async function () {
        const device = await request.call(this);
        globalThis.lose = () => device.destroy();
        return device;
      };
      OffscreenCanvas.prototype.getContext = function (...rest) {
        const gl = get.apply(this, rest);
        globalThis.lose = () => gl.getExtension("WEBGL_lose_context").loseContext();
        return gl;
      };
    }""")
    site.open(LOOK_UP, backend, {"n": (1, 4)})
    during = f"async () => {{ const run = model.run({GOOD}); await 0; lose(); await run; }}"
    for script in (during, RUN_GOOD):
        with pytest.raises(PageError, match="^DeviceError: the GPU was lost"):
            site.browser.call(script)


def test_auto_falls_back_and_then_says_what_is_missing(site):
    folder = site.export(LOOK_UP, {"n": (1, 4)})
    assert site.load(folder) == "webgpu"
    site.browser.call("() => delete Navigator.prototype.gpu")
    assert site.load(folder) == "webgl"
    assert site.browser.call(RUN_GOOD) == RIGHT
    site.browser.call("""() => {
      OffscreenCanvas.prototype.getContext = HTMLCanvasElement.prototype.getContext = () => null;
    }""")
    with pytest.raises(PageError, match="^DeviceError: .*webgpu: the browser lacks it; webgl: "):
        site.load(folder)
    with pytest.raises(PageError, match='^OptionError: there is no back end "vulkan"'):
        site.load(folder, "vulkan")


def test_files_are_checked_and_then_kept_by_their_content(site):
    model = parse("g (float[9] x) => (float[9] y) { y = Mul (x, w) }", w=floats(9, seed=77))
    folder = site.export(model, backends=["webgl"])
    (path,) = folder.glob("data/*.bin")
    whole = path.read_bytes()
    for content, message in [(whole[:-4], "cut off"), (whole[::-1], "damaged"), (None, "404")]:
        path.write_bytes(content) if content else path.unlink()
        with pytest.raises(PageError, match=f"^ModelError: .*{path.name}.*{message}"):
            site.load(folder)
    path.write_bytes(whole)
    site.load(folder)
    site.browser.until(
        f"(await (await caches.open('texelrt')).keys()).some((x) => x.url.includes('{path.stem}'))"
    )
    path.unlink()
    site.load(folder.rename(folder.with_name("moved")))
    compare(site, model, {"x": floats(9)})


def test_another_version_of_the_format_is_refused(site):
    path = site.export(LOOK_UP, {"n": 2}, backends=["webgl"]) / "model.json"
    text = path.read_text()
    assert json.loads(text)["version"] == 2
    for content, message in [
        (
            json.dumps(json.loads(text) | {"version": 3}),
            "format version 3, and this player reads 1 and 2",
        ),
        (text[:-9], "cut off"),
    ]:
        path.write_text(content)
        with pytest.raises(PageError, match=message):
            site.load(path.parent)


def test_progress_and_printed_shaders(site):
    folder = site.export(LOOK_UP, {"n": 2})
    site.browser.visit(f"{site.url}blank.html?printShader=GATHER,conv")
    seen = site.browser.call(
        """async (folder, seen = []) => {
          const { load } = await import(`/${folder}/texelrt.js`);
          await load(`/${folder}/model.json`, { onProgress: (now) => seen.push(now) });
          return seen;
        }""",
        folder.name,
    )
    assert 0 < seen[0]["loaded"] < seen[-1]["loaded"] == seen[-1]["total"]
    shader, hint = site.browser.console
    assert shader.startswith("// ==== gather") and "@compute" in shader
    assert hint.startswith('printShader: no key holds "conv"')


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_webgl_sums_a_long_product_in_four_targets_at_any_shape(site, precision):
    model = parse(
        """g (float[n, 50, 9, 53] x) => (float[n, 70, 9, 33] y) {
            c = Conv <pads = [1, 1, 1, 1]> (x, filter)
            r = Relu (c)
            y = MatMul (r, matrix)
        }""",
        filter=floats(70, 50, 3, 3) / 20,
        matrix=floats(53, 33) / 8,
    )
    site.open(model, "webgl", {"n": (1, 3)}, precision=precision)
    assert sum("planes" in key for key in site.browser.call("() => Object.keys(model.shaders)")) > 1
    for count in (2, 3, 1):
        compare(
            site, model, {"x": floats(count, 50, 9, 53)}, atol={"f32": 1e-4}.get(precision, 2e-2)
        )


def test_a_recurrent_layer_at_any_length(site, backend):
    model = parse(
        """g (float[n, 2, 5] x) => (float[n, 2, 2, 6] y, float[2, 2, 6] h) {
            y, h = LSTM <hidden_size = 6, direction = "bidirectional"> (x, w, r)
        }""",
        w=floats(2, 24, 5) / 2,
        r=floats(2, 24, 6) / 2,
    )
    site.open(model, backend, {"n": (1, 20)})
    for length in (20, 1, 8, 9, 17):
        compare(site, model, {"x": floats(length, 2, 5)})
