/** @import { Backend, Data, Input, Model, Options } from "../pages/texelrt.js" */
/** @import { Bundle, Device, Manifest, Program } from "./format.js" */
import { checkInputs, fromSlots, toSlot } from "./arrays.js";
import { fault, listed, messageOf } from "./errors.js";
import { Files, fetchManifest } from "./files.js";
import { choosePlan } from "./sizes.js";
import { WebGl } from "./webgl.js";
import { WebGpu } from "./webgpu.js";

/** In the order that "auto" tries them. */
const BACKENDS = { webgpu: WebGpu, webgl: WebGl };
const OPTIONS = ["backend", "printShader", "onProgress"];
const DOWNLOADS_AT_ONCE = 4;

/**
 * Downloads an exported model and compiles its shaders.
 * @param {string | URL} url of its model.json
 * @param {Options} options
 * @returns {Promise<Model>}
 */
export async function load(url, options = {}) {
  const { backend: wanted = "auto" } = options;
  for (const name of Object.keys(options).filter((name) => !OPTIONS.includes(name))) {
    throw fault(
      "OptionError",
      `there is no option ${listed([name])}; there are ${listed(OPTIONS)}`,
    );
  }
  const names = /** @type {Backend[]} */ (Object.keys(BACKENDS));
  if (wanted !== "auto" && !names.includes(wanted)) {
    const known = listed(["auto", ...names]);
    throw fault("OptionError", `there is no back end ${listed([wanted])}; choose from ${known}`);
  }
  const base = new URL(url, globalThis.document?.baseURI ?? location.href);
  const manifest = await fetchManifest(base);
  const reasons = [];
  for (const backend of wanted === "auto" ? names : [wanted]) {
    const bundle = manifest.backends[backend];
    const device = bundle ? await BACKENDS[backend].open(bundle).catch(messageOf) : "not exported";
    if (bundle && typeof device !== "string") {
      const program = await prepare(device, bundle, base, options);
      return new LoadedModel(manifest, program, backend, device);
    }
    reasons.push(`${backend}: ${device}`);
  }
  throw fault("DeviceError", `the model needs WebGPU or WebGL 2; ${reasons.join("; ")}`);
}

/**
 * Compiles the shaders while the weights arrive. Each file goes to the device and is let go.
 * @param {Device} device
 * @param {Bundle} bundle
 * @param {URL} base
 * @param {Options} options
 */
async function prepare(device, bundle, base, { onProgress, printShader }) {
  const total = bundle.pieces.reduce((sum, piece) => sum + piece.bytes, bundle.program.bytes);
  let loaded = 0;
  const files = new Files(base, (bytes) => {
    loaded += bytes;
    onProgress?.({ loaded, total });
  });
  const waiting = [...bundle.pieces];

  async function compile() {
    /** @type {Program} */
    const program = JSON.parse(new TextDecoder().decode(await files.get(bundle.program)));
    print(program, printShader ?? new URLSearchParams(location.search).get("printShader") ?? "");
    await Promise.all(Object.entries(program.shaders).map((each) => device.compile(...each)));
    return program;
  }

  async function download() {
    for (let piece; (piece = waiting.shift()); ) {
      const bytes = await files.get(piece);
      for (const [weight, to, from, length] of piece.parts) {
        device.upload(weight, to, bytes.subarray(from, from + length));
      }
    }
  }

  try {
    const compiling = compile();
    await Promise.all([compiling, ...Array.from({ length: DOWNLOADS_AT_ONCE }, download)]);
    await device.loaded();
    return await compiling;
  } catch (error) {
    waiting.length = 0;
    files.abort();
    device.dispose();
    throw error;
  }
}

/**
 * @param {Program} program
 * @param {string} selection
 */
function print({ shaders }, selection) {
  const words = String(selection)
    .toLowerCase()
    .split(",")
    .map((word) => word.trim());
  const keys = Object.keys(shaders);
  const matches = (/** @type {string} */ word, /** @type {string} */ key) =>
    word && (word === "all" || key.toLowerCase().includes(word));
  for (const key of keys.filter((key) => words.some((word) => matches(word, key)))) {
    console.log(`// ==== ${key} ====\n${shaders[key].source}`);
  }
  const unmatched = words.filter((word) => word && !keys.some((key) => matches(word, key)));
  if (unmatched.length) {
    console.warn(
      `printShader: no key holds ${listed(unmatched)}. The keys are:\n${keys.join("\n")}`,
    );
  }
}

/** @implements {Model} */
class LoadedModel {
  #manifest;
  #plans;
  #device;
  #isDisposed = false;
  /** @type {Promise<unknown>} */
  #lastTurn = Promise.resolve();
  /** @type {(ReturnType<typeof choosePlan> & { open: string }) | null} */
  #chosen = null;
  /** The number of the run, and a seed for the random nodes that have none. */
  #random = Uint32Array.of(0, crypto.getRandomValues(new Uint32Array(1))[0]);

  /**
   * @param {Manifest} manifest
   * @param {Program} program
   * @param {Backend} backend
   * @param {Device} device
   */
  constructor(manifest, { shaders, plans }, backend, device) {
    this.#manifest = manifest;
    this.#plans = plans;
    this.#device = device;
    this.name = manifest.name;
    this.backend = backend;
    this.inputs = structuredClone(manifest.inputs);
    this.outputs = structuredClone(manifest.outputs);
    this.sizes = structuredClone(manifest.sizes);
    this.shaders = Object.fromEntries(Object.entries(shaders).map(([k, s]) => [k, s.source]));
  }

  /** @param {Record<string, Input>} given */
  async run(given) {
    if (this.#isDisposed) throw fault("ModelError", "the model was disposed");
    const { inputs, open } = checkInputs(this.#manifest, given);
    const turn = this.#lastTurn.then(() => this.#run(inputs, open));
    this.#lastTurn = turn.then(
      () => {},
      () => {},
    );
    return turn;
  }

  /**
   * @param {{ data: Data, shape: number[] }[]} inputs
   * @param {number[]} open
   */
  async #run(inputs, open) {
    if (this.#chosen?.open !== open.join()) {
      this.#chosen = { ...choosePlan(this.#plans, open), open: open.join() };
    }
    const { plan, sizes } = this.#chosen;
    const random = { data: this.#random.slice(), shape: [2] };
    this.#random[0]++;
    const stored = plan.inputs.map((part) =>
      toSlot(inputs[part.input] ?? random, part, plan.slots[part.slot], sizes),
    );
    const wanted = plan.outputs.flatMap(({ parts }) => parts.map((part) => part.slot));
    const results = await this.#device.run(plan, sizes, stored, wanted);
    let next = 0;
    const outputs = this.#manifest.outputs.map(({ name, type }, at) => {
      const shape = plan.outputs[at].shape.map((row) => sizes[row]);
      const parts = plan.outputs[at].parts.map((part) => ({
        part,
        slot: plan.slots[part.slot],
        bytes: results[next++],
      }));
      return /** @type {const} */ ([
        name,
        { data: fromSlots(type, shape, parts, sizes), shape, type },
      ]);
    });
    return Object.fromEntries(outputs);
  }

  dispose() {
    this.#isDisposed = true;
    this.#lastTurn.then(() => this.#device.dispose());
  }
}
