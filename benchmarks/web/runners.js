// Each runner loads its library and a case's model, and gives a function from inputs to an output.
// Every run uploads its inputs and reads its result back.

export async function texelrt(name, backend) {
  const { load } = await import(`./${name}/texelrt.js`);
  const model = await load(`./${name}/model.json`, { backend });
  return async (feeds) => Object.values(await model.run(feeds))[0];
}

export async function onnxruntime(name, sizes) {
  const ort = await import("./node_modules/onnxruntime-web/dist/ort.webgpu.min.mjs");
  const session = await ort.InferenceSession.create(`./${name}.onnx`, {
    executionProviders: [{ name: "webgpu", validationMode: "disabled" }],
    freeDimensionOverrides: sizes,
  });
  return async (feeds) => {
    const inputs = Object.entries(feeds).map(([k, x]) => [k, new ort.Tensor(x.data, x.shape)]);
    const [output] = Object.values(await session.run(Object.fromEntries(inputs)));
    return { data: output.data, shape: output.dims };
  };
}

export async function tfjs(name, layers) {
  await new Promise((onload, onerror) => {
    const src = "./node_modules/@tensorflow/tfjs/dist/tf.min.js";
    document.head.append(Object.assign(document.createElement("script"), { src, onload, onerror }));
  });
  const { tf } = globalThis;
  tf.enableProdMode();
  tf.env().set("SOFTWARE_WEBGL_ENABLED", true);
  if (!(await tf.setBackend("webgl"))) throw new Error("TF.js has no WebGL");
  const compute = layers ? await network(tf, name, layers) : (x) => scatter(tf, x);
  return async (feeds) => {
    const output = tf.tidy(() => compute(feeds));
    const data = await output.data();
    output.dispose();
    return { data, shape: output.shape };
  };
}

function scatter(tf, { indices, updates }) {
  const where = tf.tensor(Int32Array.from(indices.data, Number), indices.shape);
  return tf.scatterND(where, tf.tensor(updates.data, updates.shape), [30, 28, 512]);
}

async function network(tf, name, layers) {
  const all = new Float32Array(await (await fetch(`./${name}.bin`)).arrayBuffer());
  let end = 0;
  const take = (shape) => tf.tensor(all.slice(end, (end += tf.util.sizeFromShape(shape))), shape);
  const weights = layers.map((layer) => ({
    filter: take(layer.filter),
    bias: take([layer.width]),
  }));
  return ({ image }) => {
    const values = [tf.tensor(image.data, image.shape)];
    for (const [at, layer] of layers.entries()) {
      const x = layer.pools ? tf.mean(values[at], [1, 2], true) : values[at];
      const y = (layer.depthwise ? tf.fused.depthwiseConv2d : tf.fused.conv2d)({
        x,
        ...weights[at],
        strides: layer.stride,
        pad: "same",
        activation: layer.clips ? "relu6" : "linear",
      });
      values.push(layer.adds ? tf.add(y, values[at - 2]) : y);
    }
    return values.at(-1);
  };
}

/** Loads a runner, and gives its first result. `again` then runs it once more. */
export async function start(runner, options, feeds) {
  const begin = performance.now();
  const run = await runner(...options);
  const output = await run(feeds);
  const time = performance.now() - begin;
  const files = performance.getEntriesByType("resource").filter((x) => x.startTime >= begin);
  globalThis.again = async () => {
    const before = performance.now();
    await run(feeds);
    return performance.now() - before;
  };
  return { output, time, files: files.map((file) => new URL(file.name).pathname) };
}
