/** @import { Data } from "../pages/texelrt.js" */
/** @import { Bundle, Device, Plan, Shader, Step } from "./format.js" */
import { fault, lostDevice } from "./errors.js";
import { pauses, placeSlots } from "./sizes.js";

/** One triangle that covers the viewport. */
const VERTEX_SOURCE = `#version 300 es
void main() {
  gl_Position = vec4(gl_VertexID == 1 ? 3.0 : -1.0, gl_VertexID == 2 ? 3.0 : -1.0, 0.0, 1.0);
}`;

/** For each size of texel in bytes: the internal format, the channels, and the type of one. */
const FORMATS = /** @type {const} */ ({
  1: ["R8UI", "RED_INTEGER", "UNSIGNED_BYTE"],
  2: ["R16UI", "RED_INTEGER", "UNSIGNED_SHORT"],
  4: ["R32UI", "RED_INTEGER", "UNSIGNED_INT"],
  8: ["RG32UI", "RG_INTEGER", "UNSIGNED_INT"],
  16: ["RGBA32UI", "RGBA_INTEGER", "UNSIGNED_INT"],
});

/** @typedef {{ program: WebGLProgram, sizes: WebGLUniformLocation | null, targets: number }} Linked */

/** A tensor lies in its lower left corner, so one texture serves every shape that fits. */
class Texture {
  #gl;
  #format;
  /** @type {WebGLFramebuffer | null} */
  #framebuffer = null;

  /**
   * @param {WebGL2RenderingContext} gl
   * @param {number} texel
   * @param {number[]} grid
   */
  constructor(gl, texel, [width, height]) {
    this.#gl = gl;
    this.#format = FORMATS[/** @type {1} */ (texel)].map((name) => gl[name]);
    this.texel = texel;
    this.width = width;
    this.height = height;
    this.bytes = texel * width * height;
    this.name = gl.createTexture();
    gl.bindTexture(gl.TEXTURE_2D, this.name);
    // With any other filter, integers read as zeros.
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MIN_FILTER, gl.NEAREST);
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MAG_FILTER, gl.NEAREST);
    gl.texStorage2D(gl.TEXTURE_2D, 1, this.#format[0], width, height);
  }

  /**
   * @param {number} firstRow
   * @param {number} width
   * @param {Data} data whole rows
   */
  write(firstRow, width, { buffer, byteOffset, byteLength }) {
    const [gl, [, channels, type]] = [this.#gl, this.#format];
    const View = { 1: Uint8Array, 2: Uint16Array }[this.texel] ?? Uint32Array;
    const view = new View(buffer, byteOffset, byteLength / View.BYTES_PER_ELEMENT);
    const height = byteLength / this.texel / width;
    gl.bindTexture(gl.TEXTURE_2D, this.name);
    gl.texSubImage2D(gl.TEXTURE_2D, 0, 0, firstRow, width, height, channels, type, view);
  }

  bindAsTarget() {
    const [gl, isFirst] = [this.#gl, !this.#framebuffer];
    this.#framebuffer ??= gl.createFramebuffer();
    gl.bindFramebuffer(gl.FRAMEBUFFER, this.#framebuffer);
    if (isFirst) {
      gl.framebufferTexture2D(gl.FRAMEBUFFER, gl.COLOR_ATTACHMENT0, gl.TEXTURE_2D, this.name, 0);
    }
  }

  free() {
    this.#gl.deleteFramebuffer(this.#framebuffer);
    this.#gl.deleteTexture(this.name);
  }
}

/** @implements {Device} */
export class WebGl {
  #gl;
  #weights;
  #vertex;
  /** @type {Map<string, Linked>} */
  #programs = new Map();
  /** @type {Set<Texture>} */
  #owned = new Set();
  /** @type {{ sizes: number[], places: Texture[] } | null} */
  #bound = null;
  /** @type {Map<Step, WebGLFramebuffer>} For the steps with several targets, at this shape. */
  #framebuffers = new Map();

  /** @param {Bundle} bundle */
  static async open(bundle) {
    const options = { antialias: false, depth: false, powerPreference: "high-performance" };
    const gl = /** @type {WebGL2RenderingContext | null} */ (
      (globalThis.OffscreenCanvas && new OffscreenCanvas(1, 1).getContext("webgl2", options)) ??
        globalThis.document?.createElement("canvas").getContext("webgl2", options)
    );
    if (!gl) throw new Error("the browser offers no WebGL 2 context");
    const longest = gl.getParameter(gl.MAX_TEXTURE_SIZE);
    if (longest < Number(bundle.longestEdge)) {
      throw new Error(`the export needs textures of ${bundle.longestEdge}, not ${longest}`);
    }
    return new WebGl(gl, bundle);
  }

  /**
   * @param {WebGL2RenderingContext} gl
   * @param {Bundle} bundle
   */
  constructor(gl, bundle) {
    this.#gl = gl;
    gl.pixelStorei(gl.UNPACK_ALIGNMENT, 1);
    this.#vertex = this.#shader(gl.VERTEX_SHADER, VERTEX_SOURCE);
    this.#weights = bundle.weights.map(({ texel, grid }) => new Texture(gl, texel, grid));
  }

  /**
   * @param {number} stage
   * @param {string} source
   */
  #shader(stage, source) {
    const shader = this.#gl.createShader(stage);
    if (!shader) throw lostDevice("while compiling");
    this.#gl.shaderSource(shader, source);
    this.#gl.compileShader(shader);
    return shader;
  }

  /**
   * Asks for no result at first, so that the browser compiles all shaders side by side.
   * @param {string} key
   * @param {Shader} shader
   */
  async compile(key, { source, bindings }) {
    const gl = this.#gl;
    const parallel = gl.getExtension("KHR_parallel_shader_compile");
    const [program, fragment] = [gl.createProgram(), this.#shader(gl.FRAGMENT_SHADER, source)];
    gl.attachShader(program, this.#vertex);
    gl.attachShader(program, fragment);
    gl.linkProgram(program);
    await this.#until(
      () => !parallel || gl.getProgramParameter(program, parallel.COMPLETION_STATUS_KHR),
    );
    if (!gl.getProgramParameter(program, gl.LINK_STATUS)) {
      if (gl.isContextLost()) throw lostDevice("while compiling");
      const log = `${gl.getShaderInfoLog(fragment)} ${gl.getProgramInfoLog(program)}`;
      throw fault("DeviceError", `the shader ${key} did not compile: ${log}`);
    }
    gl.useProgram(program);
    const targets = bindings.filter(({ writes }) => writes).length;
    for (const [unit, { name }] of bindings.slice(targets).entries()) {
      gl.uniform1i(gl.getUniformLocation(program, name), unit);
    }
    this.#programs.set(key, { program, sizes: gl.getUniformLocation(program, "size"), targets });
  }

  /** @type {Device["upload"]} */
  upload(weight, offset, bytes) {
    const texture = this.#weights[weight];
    texture.write(offset / texture.texel / texture.width, texture.width, bytes);
  }

  async loaded() {
    this.#check();
  }

  /**
   * @param {Plan} plan
   * @param {number[]} sizes
   * @param {Data[]} inputs
   * @param {number[]} wanted
   */
  async run(plan, sizes, inputs, wanted) {
    const gl = this.#gl;
    if (gl.isContextLost()) this.#check();
    const gridOf = (/** @type {number} */ slot) => plan.slots[slot].grid.map((row) => sizes[row]);
    const places = this.#place(plan, sizes, gridOf);
    plan.inputs.forEach(({ slot }, at) => places[slot].write(0, gridOf(slot)[0], inputs[at]));
    const checks = pauses(plan.steps, sizes).flatMap((pause, at) => {
      if (pause) gl.flush();
      return this.#draw(plan, plan.steps[at], sizes, places);
    });
    const reads = wanted.map((slot) => this.#startReading(places[slot], gridOf(slot)));
    const fence = /** @type {WebGLSync} */ (gl.fenceSync(gl.SYNC_GPU_COMMANDS_COMPLETE, 0));
    gl.flush();
    try {
      await this.#until(
        () =>
          gl.getSyncParameter(fence, gl.SYNC_STATUS) === gl.SIGNALED &&
          checks.every(({ query }) => gl.getQueryParameter(query, gl.QUERY_RESULT_AVAILABLE)),
      );
      const failed = checks.find(({ query }) => gl.getQueryParameter(query, gl.QUERY_RESULT));
      const results = reads.map((read) => this.#finishReading(read));
      this.#check();
      if (failed) throw fault("InputError", failed.message);
      return results;
    } finally {
      gl.deleteSync(fence);
      for (const { query } of checks) gl.deleteQuery(query);
      for (const { buffer } of reads) gl.deleteBuffer(buffer);
    }
  }

  /**
   * @param {Plan} plan
   * @param {number[]} sizes
   * @param {(slot: number) => number[]} gridOf
   */
  #place(plan, sizes, gridOf) {
    if (this.#bound?.sizes !== sizes) {
      for (const framebuffer of this.#framebuffers.values())
        this.#gl.deleteFramebuffer(framebuffer);
      this.#framebuffers.clear();
      // The targets of one pass must have one size.
      const groups = plan.steps.map((step) => step.slots.slice(0, this.#linked(step).targets));
      const exact = new Set(groups.filter((slots) => slots.length > 1).flat());
      const places = placeSlots(
        plan,
        this.#owned,
        ({ texel, width, height }, slot) => {
          const spare = [width - gridOf(slot)[0], height - gridOf(slot)[1]];
          const fits = spare.every((texels) => (exact.has(slot) ? texels === 0 : texels >= 0));
          return fits && texel === plan.slots[slot].texel;
        },
        (slot) => new Texture(this.#gl, plan.slots[slot].texel, gridOf(slot)),
      );
      this.#bound = { sizes, places };
    }
    return this.#bound.places;
  }

  /**
   * A step with an error draws only the texels where that has happened.
   * @param {Plan} plan
   * @param {Step} step
   * @param {number[]} sizes
   * @param {Texture[]} places
   */
  #draw(plan, step, sizes, places) {
    const gl = this.#gl;
    const linked = this.#linked(step);
    const sources = step.slots
      .map(Number)
      .map((slot) => places[slot] ?? this.#weights[Number(plan.slots[slot].weight)]);
    this.#bindTargets(step, sources.splice(0, linked.targets));
    gl.viewport(0, 0, sizes[step.grid[0]], sizes[step.grid[1]]);
    gl.useProgram(linked.program);
    if (step.uniforms.length) {
      const values = new Int32Array(4 * Math.ceil(step.uniforms.length / 4));
      values.set(step.uniforms.map((row) => sizes[row]));
      gl.uniform4iv(linked.sizes, values);
    }
    for (const [unit, source] of sources.entries()) {
      gl.activeTexture(gl.TEXTURE0 + unit);
      gl.bindTexture(gl.TEXTURE_2D, source.name);
    }
    const checks = step.errors.map((message) => ({ message, query: gl.createQuery() }));
    const writes = !checks.length;
    gl.colorMask(writes, writes, writes, writes); // or WebGL refuses a shader with no output
    if (checks.length) gl.beginQuery(gl.ANY_SAMPLES_PASSED, checks[0].query);
    gl.drawArrays(gl.TRIANGLES, 0, 3);
    if (checks.length) gl.endQuery(gl.ANY_SAMPLES_PASSED);
    return checks;
  }

  /** @param {Step} step */
  #linked(step) {
    return /** @type {Linked} */ (this.#programs.get(step.shader));
  }

  /**
   * @param {Step} step
   * @param {Texture[]} targets
   */
  #bindTargets(step, targets) {
    if (targets.length === 1) return targets[0].bindAsTarget();
    const [gl, known] = [this.#gl, this.#framebuffers.get(step)];
    const framebuffer = known ?? gl.createFramebuffer();
    gl.bindFramebuffer(gl.FRAMEBUFFER, framebuffer);
    if (known) return;
    this.#framebuffers.set(step, framebuffer);
    const points = targets.map((_, at) => gl.COLOR_ATTACHMENT0 + at);
    for (const [at, { name }] of targets.entries()) {
      gl.framebufferTexture2D(gl.FRAMEBUFFER, points[at], gl.TEXTURE_2D, name, 0);
    }
    gl.drawBuffers(points);
  }

  /**
   * Four words to a texel is the only form in which every device gives integers back.
   * @param {Texture} texture
   * @param {number[]} grid
   */
  #startReading(texture, [width, height]) {
    const [gl, count] = [this.#gl, width * height];
    const buffer = gl.createBuffer();
    texture.bindAsTarget();
    gl.bindBuffer(gl.PIXEL_PACK_BUFFER, buffer);
    gl.bufferData(gl.PIXEL_PACK_BUFFER, 16 * count, gl.STREAM_READ);
    gl.readPixels(0, 0, width, height, gl.RGBA_INTEGER, gl.UNSIGNED_INT, 0);
    return { buffer, count, texel: texture.texel };
  }

  /** @param {{ buffer: WebGLBuffer, count: number, texel: number }} read */
  #finishReading({ buffer, count, texel }) {
    const [gl, wide] = [this.#gl, new Uint32Array(4 * count)];
    gl.bindBuffer(gl.PIXEL_PACK_BUFFER, buffer);
    gl.getBufferSubData(gl.PIXEL_PACK_BUFFER, 0, wide);
    if (texel === 16) return wide.buffer;
    const View = { 1: Uint8Array, 2: Uint16Array }[texel] ?? Uint32Array;
    const words = texel / View.BYTES_PER_ELEMENT;
    const narrow = new View(count * words);
    return narrow.map((_, at) => wide[4 * Math.floor(at / words) + (at % words)]).buffer;
  }

  /**
   * WebGL has no event for work that has ended, and its answers change only between tasks.
   * @param {() => unknown} isDone
   */
  async #until(isDone) {
    do await new Promise((resolve) => setTimeout(resolve));
    while (!this.#gl.isContextLost() && !isDone());
  }

  #check() {
    const [gl, error] = [this.#gl, this.#gl.getError()];
    if (gl.isContextLost()) throw lostDevice("WebGL's context is gone");
    if (!error) return;
    while (gl.getError() && !gl.isContextLost());
    for (const texture of this.#owned) texture.free(); // some may have got no memory
    this.#owned.clear();
    this.#bound = null;
    const what = error === gl.OUT_OF_MEMORY ? "is out of memory" : `reports the error ${error}`;
    throw fault("DeviceError", `WebGL ${what}`);
  }

  dispose() {
    this.#gl.getExtension("WEBGL_lose_context")?.loseContext();
  }
}
