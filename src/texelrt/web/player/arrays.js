/** @import { Data, Input } from "../pages/texelrt.js" */
/** @import { Manifest, Part, Slot } from "./format.js" */
import { fault, listed } from "./errors.js";

/** @type {Record<string, { new (source: any): Data, BYTES_PER_ELEMENT: number }>} */
const ARRAYS = {
  bool: Uint8Array,
  int2: Int8Array,
  int4: Int8Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint2: Uint8Array,
  uint4: Uint8Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
};

/** @param {string} type */
export function arrayOf(type) {
  return ARRAYS[type] ?? Float32Array;
}

/** @param {readonly number[]} numbers */
export function product(numbers) {
  return numbers.reduce((a, b) => a * b, 1);
}

/**
 * Copies what a caller gave into arrays of the model's types, and finds the open sizes.
 * @param {Manifest} manifest
 * @param {Record<string, Input>} given
 */
export function checkInputs(manifest, given) {
  const names = manifest.inputs.map((port) => port.name);
  if (typeof given !== "object" || !given || Array.isArray(given)) {
    throw fault("InputError", `run takes an object with the inputs ${listed(names)}`);
  }
  for (const name of Object.keys(given).filter((name) => !names.includes(name))) {
    throw fault("InputError", `the model has no input ${listed([name])}; it has ${listed(names)}`);
  }
  /** @type {Map<string, number>} */
  const found = new Map();
  const inputs = manifest.inputs.map((port) => {
    const what = `the input ${listed([port.name])}`;
    if (!Object.hasOwn(given, port.name)) throw fault("InputError", `${what} was not given`);
    const { data, shape = port.shape } = given[port.name] ?? {};
    if (!Array.isArray(data) && !(ArrayBuffer.isView(data) && "length" in data)) {
      throw fault("InputError", `${what} is { data, shape }, with an array or a typed array`);
    }
    const sizes = checkShape(what, shape, port.shape, manifest, found);
    if (data.length !== product(sizes)) {
      const need = `its shape [${sizes}] takes ${product(sizes)}`;
      throw fault("InputError", `${what} has ${data.length} values, but ${need}`);
    }
    return { data: converted(what, data, port.type), shape: sizes };
  });
  return { inputs, open: manifest.sizes.map(({ name }) => Number(found.get(name))) };
}

/**
 * @param {string} what
 * @param {unknown} shape
 * @param {(number | string)[]} declared
 * @param {Manifest} manifest
 * @param {Map<string, number>} found the open sizes so far
 * @returns {number[]}
 */
function checkShape(what, shape, declared, manifest, found) {
  const suits = (/** @type {any} */ size, /** @type {number} */ axis) =>
    Number.isInteger(size) && (typeof declared[axis] === "string" || size === declared[axis]);
  if (!Array.isArray(shape) || shape.length !== declared.length || ![...shape].every(suits)) {
    const got = shape === declared ? "and none was given" : `not [${shape}]`;
    throw fault("InputError", `${what} takes the shape [${declared}], ${got}`);
  }
  for (const [axis, size] of shape.entries()) {
    const range = manifest.sizes.find(({ name }) => name === declared[axis]);
    if (!range) continue;
    const { name, low, high, step } = range;
    const said = `${listed([name])} is ${size} in ${what}`;
    if (size < low || size > high || (size - low) % step) {
      const span = `${low}..${high}${step > 1 ? ` in steps of ${step}` : ""}`;
      throw fault("InputError", `${said}, outside the range ${span} that was exported`);
    }
    if ((found.get(name) ?? size) !== size) {
      throw fault("InputError", `${said}, but was ${found.get(name)} before`);
    }
    found.set(name, size);
  }
  return [...shape];
}

/**
 * Rounding a float is what users expect. Changing an integer, or overflowing, is not.
 * @param {string} what
 * @param {ArrayLike<any>} data
 * @param {string} type
 */
function converted(what, data, type) {
  const Type = arrayOf(type);
  const bits = type === "bool" ? 1 : Number(/^u?int(\d+)/.exec(type)?.[1] ?? 0);
  const isNarrow = type === "float16" || (bits > 0 && bits < 8);
  if (data instanceof Type && !isNarrow) return new Type(data);
  const low = type.startsWith("int") ? -(2 ** (bits - 1)) : 0;
  const limit = type === "float16" ? 65520 : 2 ** 128 - 2 ** 103;
  const array = new Type(data.length);
  for (let at = 0; at < data.length; at++) {
    const value = data[at];
    const isNumber = ["number", "bigint", "boolean"].includes(typeof value);
    const number = isNumber ? Number(value) : NaN;
    const fits = bits
      ? Number.isInteger(number) && value >= low && value < low + 2 ** bits
      : isNumber && !(Number.isFinite(number) && Math.abs(number) >= limit);
    if (!fits) {
      const shown = isNumber ? value : `a value of the type ${typeof value}`;
      throw fault("InputError", `${what} takes ${type}, which cannot hold ${shown}`);
    }
    array[at] = bits === 64 ? BigInt(value) : number;
  }
  return array;
}

/**
 * For each axis, how far each index along it moves an element of a row-major array.
 * @param {number[]} whole the array's shape
 * @param {number[]} starts
 * @param {number[]} shape of a part of it
 */
function rowMajorOffsets(whole, starts, shape) {
  return shape.map((size, axis) => {
    const stride = product(whole.slice(axis + 1));
    return new Int32Array(size).map((_, at) => (starts[axis] + at) * stride);
  });
}

/**
 * The same for a slot.
 * @param {Slot} slot
 * @param {number[]} shape
 */
function storedOffsets({ axes, packed }, shape) {
  const order = axes ?? [...shape.keys()];
  const offsets = shape.map((size) => new Int32Array(size));
  let stride = packed ? 4 : 1;
  for (const [inward, axis] of [...order].reverse().entries()) {
    const paired = packed && inward < 2;
    offsets[axis] = offsets[axis].map((_, at) =>
      paired ? (at >> 1) * stride + (at & 1) * (inward + 1) : at * stride,
    );
    stride *= paired ? Math.ceil(shape[axis] / 2) : shape[axis];
  }
  return offsets;
}

/**
 * @param {Data} target
 * @param {Int32Array[]} to
 * @param {Data} source
 * @param {Int32Array[]} from
 */
function copy(target, to, source, from, axis = 0, toBase = 0, fromBase = 0) {
  if (!to.length) return void (target[0] = source[0]);
  const [mine, theirs] = [to[axis], from[axis]];
  if (axis === to.length - 1) {
    for (let i = 0; i < mine.length; i++) target[toBase + mine[i]] = source[fromBase + theirs[i]];
    return;
  }
  for (let i = 0; i < mine.length; i++) {
    copy(target, to, source, from, axis + 1, toBase + mine[i], fromBase + theirs[i]);
  }
}

/**
 * A part of an input, as its slot holds it.
 * @param {{ data: Data, shape: number[] }} input
 * @param {Part} part
 * @param {Slot} slot
 * @param {number[]} sizes
 */
export function toSlot(input, part, slot, sizes) {
  const shape = slot.shape.map((row) => sizes[row]);
  const isWhole = !slot.axes && product(shape) === input.data.length;
  if (isWhole && input.data.byteLength % 4 === 0) return input.data;
  const bytes = slot.axes
    ? product(slot.grid.map((r) => sizes[r])) * slot.texel
    : sizes[slot.bytes];
  const stored = new (arrayOf(slot.type))(new ArrayBuffer(bytes));
  const from = rowMajorOffsets(input.shape, part.starts, shape);
  copy(stored, storedOffsets(slot, shape), input.data, from);
  return stored;
}

/**
 * Joins an output from its parts.
 * @param {string} type
 * @param {number[]} whole its shape
 * @param {{ part: Part, slot: Slot, bytes: ArrayBuffer }[]} parts
 * @param {number[]} sizes
 */
export function fromSlots(type, whole, parts, sizes) {
  const [Type, count] = [arrayOf(type), product(whole)];
  if (parts.length === 1 && !parts[0].slot.axes && arrayOf(parts[0].slot.type) === Type) {
    const length = count * Type.BYTES_PER_ELEMENT;
    const { bytes } = parts[0];
    return new Type(bytes.byteLength === length ? bytes : bytes.slice(0, length));
  }
  const data = new Type(count);
  for (const { part, slot, bytes } of parts) {
    const shape = slot.shape.map((row) => sizes[row]);
    const stored = new (arrayOf(slot.type))(bytes);
    copy(data, rowMajorOffsets(whole, part.starts, shape), stored, storedOffsets(slot, shape));
  }
  return data;
}
