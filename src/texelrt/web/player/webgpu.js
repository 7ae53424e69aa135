/** @import { Data } from "../pages/texelrt.js" */
/** @import { Bundle, Device, Plan, Shader } from "./format.js" */
import { fault, lostDevice, messageOf } from "./errors.js";
import { pauses, placeSlots } from "./sizes.js";

/** Of a binding's offset. */
const ALIGNMENT = 256;

/** @typedef {{ buffer: GPUBuffer, bytes: number, free(): void }} HeldBuffer */

/** @implements {Device} */
export class WebGpu {
  #device;
  #weights;
  /** @type {Map<string, { pipeline: GPUComputePipeline, layout: GPUBindGroupLayout }>} */
  #pipelines = new Map();
  /** @type {Set<HeldBuffer>} */
  #owned = new Set();
  /** @type {ReturnType<WebGpu["bind"]> | null} */
  #bound = null;
  /** @type {Error | null} */
  #lost = null;

  /** @param {Bundle} bundle */
  static async open(bundle) {
    if (!navigator.gpu) {
      throw new Error(isSecureContext ? "the browser lacks it" : "it needs HTTPS or localhost");
    }
    const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
    if (!adapter) throw new Error("the browser offers no adapter");
    return new WebGpu(await adapter.requestDevice(), bundle);
  }

  /**
   * @param {GPUDevice} device
   * @param {Bundle} bundle
   */
  constructor(device, bundle) {
    this.#device = device;
    device.lost.then((info) => (this.#lost = lostDevice(info.message || info.reason)));
    this.#watch();
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_DST;
    this.#weights = bundle.weights.map(({ bytes }) => device.createBuffer({ size: bytes, usage }));
  }

  /**
   * @param {string} key
   * @param {Shader} shader
   */
  async compile(key, { source, bindings }) {
    const device = this.#device;
    /** @type {GPUBufferBindingType[]} */
    const storage = bindings.map(({ writes }) => (writes ? "storage" : "read-only-storage"));
    const layout = device.createBindGroupLayout({
      entries: [/** @type {const} */ ("uniform"), ...storage].map((type, binding) => ({
        binding,
        visibility: GPUShaderStage.COMPUTE,
        buffer: { type },
      })),
    });
    const module = device.createShaderModule({ code: source });
    try {
      const pipeline = await device.createComputePipelineAsync({
        layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }),
        compute: { module, entryPoint: "main" },
      });
      this.#pipelines.set(key, { pipeline, layout });
    } catch (error) {
      const said = (await module.getCompilationInfo()).messages.map((each) => each.message);
      const reason = said.join("; ") || messageOf(error);
      throw this.#lost ?? fault("DeviceError", `the shader ${key} did not compile: ${reason}`);
    }
  }

  /** @type {Device["upload"]} */
  upload(weight, offset, bytes) {
    this.#device.queue.writeBuffer(this.#weights[weight], offset, bytes);
  }

  loaded() {
    return this.#check();
  }

  /**
   * @param {Plan} plan
   * @param {number[]} sizes
   * @param {Data[]} inputs
   * @param {number[]} wanted
   */
  async run(plan, sizes, inputs, wanted) {
    if (this.#lost) throw this.#lost;
    this.#watch();
    if (this.#bound?.sizes !== sizes) {
      this.#unbind();
      this.#bound = this.bind(plan, sizes, wanted);
    }
    const { readback, spans, words } = this.#bound;
    this.#submit(plan, this.#bound, inputs, wanted);
    const [mapped, checked] = await Promise.allSettled([
      readback.mapAsync(GPUMapMode.READ),
      this.#check(),
    ]);
    if (checked.status === "rejected" || mapped.status === "rejected") {
      this.#unbind();
      for (const held of this.#owned) held.free();
      this.#owned.clear();
      if (checked.status === "rejected") throw checked.reason;
      throw this.#lost ?? lostDevice(mapped.status === "rejected" ? messageOf(mapped.reason) : "");
    }
    const bytes = readback.getMappedRange();
    const codes = new Uint32Array(bytes.slice(0, words.size));
    const results = spans.map(([start, end]) => bytes.slice(start, end));
    readback.unmap();
    for (const [at, step] of plan.steps.filter((step) => step.errors.length).entries()) {
      const code = codes[(at * ALIGNMENT) / 4];
      if (code) throw fault("InputError", step.errors[code - 1]);
    }
    return results;
  }

  /**
   * All that depends on a shape.
   * @param {Plan} plan
   * @param {number[]} sizes
   * @param {number[]} wanted
   */
  bind(plan, sizes, wanted) {
    const device = this.#device;
    const { COPY_DST, COPY_SRC, MAP_READ, STORAGE, UNIFORM } = GPUBufferUsage;
    const bytesOf = (/** @type {number} */ slot) => sizes[plan.slots[slot].bytes];
    const places = placeSlots(
      plan,
      this.#owned,
      (held, slot) => held.bytes >= bytesOf(slot),
      (slot) => {
        const size = bytesOf(slot);
        const buffer = device.createBuffer({ size, usage: STORAGE | COPY_SRC | COPY_DST });
        return { buffer, bytes: size, free: () => buffer.destroy() };
      },
    );
    const { values, blocks } = uniformBlocks(plan, sizes);
    const uniforms = device.createBuffer({ size: values.byteLength, usage: UNIFORM | COPY_DST });
    device.queue.writeBuffer(uniforms, 0, values);
    const checks = plan.steps.filter((step) => step.errors.length);
    const size = ALIGNMENT * Math.max(1, checks.length);
    const words = device.createBuffer({ size, usage: STORAGE | COPY_SRC | COPY_DST });
    const dispatches = plan.steps.map((step, at) => {
      const { pipeline, layout } = /** @type {any} */ (this.#pipelines.get(step.shader));
      const buffers = step.slots.map((slot) =>
        slot === null
          ? { buffer: words, offset: ALIGNMENT * checks.indexOf(step), size: 16 }
          : { buffer: places[slot]?.buffer ?? this.#weights[Number(plan.slots[slot].weight)] },
      );
      const resources = [{ buffer: uniforms, ...blocks[at] }, ...buffers];
      const entries = resources.map((resource, binding) => ({ binding, resource }));
      return { pipeline, group: device.createBindGroup({ layout, entries }) };
    });
    let end = size;
    const spans = wanted.map((slot) => [end, (end += bytesOf(slot))]);
    const readback = device.createBuffer({ size: end, usage: MAP_READ | COPY_DST });
    return { sizes, places, uniforms, words, dispatches, spans, readback };
  }

  /**
   * @param {Plan} plan
   * @param {ReturnType<WebGpu["bind"]>} bound
   * @param {Data[]} inputs
   * @param {number[]} wanted
   */
  #submit(plan, { sizes, places, words, dispatches, spans, readback }, inputs, wanted) {
    const [device, { queue }] = [this.#device, this.#device];
    plan.inputs.forEach(({ slot }, at) => queue.writeBuffer(places[slot].buffer, 0, inputs[at]));
    let encoder = device.createCommandEncoder();
    encoder.clearBuffer(words);
    let pass = encoder.beginComputePass();
    for (const [at, pause] of pauses(plan.steps, sizes).entries()) {
      if (pause) {
        pass.end();
        queue.submit([encoder.finish()]);
        encoder = device.createCommandEncoder();
        pass = encoder.beginComputePass();
      }
      const [x, y] = plan.steps[at].grid;
      pass.setPipeline(dispatches[at].pipeline);
      pass.setBindGroup(0, dispatches[at].group);
      pass.dispatchWorkgroups(sizes[x], sizes[y]);
    }
    pass.end();
    encoder.copyBufferToBuffer(words, 0, readback, 0, words.size);
    for (const [at, [start, end]] of spans.entries()) {
      encoder.copyBufferToBuffer(places[wanted[at]].buffer, 0, readback, start, end - start);
    }
    queue.submit([encoder.finish()]);
  }

  #watch() {
    this.#device.pushErrorScope("validation");
    this.#device.pushErrorScope("out-of-memory");
  }

  /** Rejects if anything has failed since `#watch`. WebGPU itself would give zeros in silence. */
  async #check() {
    const scopes = [this.#device.popErrorScope(), this.#device.popErrorScope()];
    const [memory, invalid] = await Promise.all(scopes).catch((error) => {
      throw this.#lost ?? lostDevice(messageOf(error));
    });
    if (this.#lost) throw this.#lost;
    if (memory) throw fault("DeviceError", `the GPU is out of memory: ${memory.message}`);
    if (invalid) throw fault("DeviceError", `WebGPU refused a command: ${invalid.message}`);
  }

  #unbind() {
    const bound = this.#bound;
    this.#bound = null;
    for (const buffer of [bound?.uniforms, bound?.words, bound?.readback]) buffer?.destroy();
  }

  dispose() {
    this.#device.destroy();
  }
}

/**
 * @param {Plan} plan
 * @param {number[]} sizes
 */
function uniformBlocks(plan, sizes) {
  let end = 0;
  const blocks = plan.steps.map(({ uniforms }) => {
    const size = ALIGNMENT * Math.max(1, Math.ceil((4 * uniforms.length) / ALIGNMENT));
    return { offset: (end += size) - size, size };
  });
  const values = new Int32Array(Math.max(1, end / 4));
  for (const [at, { uniforms }] of plan.steps.entries()) {
    values.set(
      uniforms.map((row) => sizes[row]),
      blocks[at].offset / 4,
    );
  }
  return { values, blocks };
}
