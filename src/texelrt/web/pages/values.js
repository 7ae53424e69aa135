// A model's inputs, at random or from a user's files.
/** @import { Input, Port } from "./texelrt.js" */

/** @type {Record<string, any>} */
const NPY_ARRAYS = {
  b1: Uint8Array,
  i1: Int8Array,
  u1: Uint8Array,
  i2: Int16Array,
  u2: Uint16Array,
  i4: Int32Array,
  u4: Uint32Array,
  i8: BigInt64Array,
  u8: BigUint64Array,
  f2: /** @type {any} */ (globalThis).Float16Array,
  f4: Float32Array,
  f8: Float64Array,
};

/**
 * @param {Port} port
 * @param {number[]} shape
 * @returns {Input}
 */
export function randomInput({ name, type }, shape) {
  const data = new Float32Array(shape.reduce((a, b) => a * b, 1));
  if (/mask/i.test(name)) return { data: data.fill(1), shape }; // a random one may hide everything
  // 0 and 1 are valid as nearly any index.
  const draw = type.includes("float") ? normal : () => Math.round(Math.random());
  return { data: data.map(draw), shape };
}

function normal() {
  return Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
}

/**
 * The axis of a picture's channels, or -1 if this is no picture.
 * @param {Port} port
 */
export function channelAxis({ shape }) {
  const fits = (/** @type {number} */ axis) => shape?.[axis] === 3 || shape?.[axis] === 1;
  return shape?.length === 4 ? ([1, 3].find(fits) ?? -1) : -1;
}

/**
 * @param {File} file
 * @param {Port} port
 * @param {number[]} shape that a picture is resized to
 * @returns {Promise<Input>}
 */
export async function fileInput(file, port, shape) {
  try {
    if (/\.npy$/i.test(file.name)) return fromNpy(await file.arrayBuffer());
    if (/\.json$/i.test(file.name)) return fromLists(JSON.parse(await file.text()));
    if (channelAxis(port) < 0) throw new Error("pick a .npy or a .json file");
    return await fromPicture(file, port, shape);
  } catch (error) {
    throw new Error(`cannot read ${file.name}: ${Object(error).message}`, { cause: error });
  }
}

/** @param {ArrayBuffer} bytes */
function fromNpy(bytes) {
  const text = (/** @type {number} */ from, /** @type {number} */ to) =>
    new TextDecoder().decode(bytes.slice(from, to));
  if (text(1, 6) !== "NUMPY") throw new Error("it is not a .npy file");
  const view = new DataView(bytes);
  const start = view.getUint8(6) > 1 ? 12 + view.getUint32(8, true) : 10 + view.getUint16(8, true);
  const header = text(10, start);
  const Type = NPY_ARRAYS[/'descr': '[<|](\w+)'/.exec(header)?.[1] ?? ""];
  if (!Type || header.includes("'fortran_order': True")) {
    throw new Error("save it as little-endian numbers in C order");
  }
  const sizes = /'shape': \((.*?)\)/.exec(header)?.[1].match(/\d+/g) ?? [];
  const data = new Type(bytes.slice(start));
  return { data, shape: sizes.map(Number) };
}

/** @param {any} lists nested */
function fromLists(lists) {
  const shape = [];
  let data = [lists];
  while (Array.isArray(data[0])) {
    const { length } = data[0];
    if (data.some((row) => row?.length !== length)) throw new Error("its lists differ in length");
    shape.push(length);
    data = data.flat();
  }
  return { data, shape };
}

/**
 * Floats go from 0 to 1, and each item of the batch gets the same picture.
 * @param {File} file
 * @param {Port} port
 * @param {number[]} shape
 */
async function fromPicture(file, port, shape) {
  const axis = channelAxis(port);
  const [height, width] = axis === 1 ? shape.slice(2) : shape.slice(1);
  const canvas = /** @type {any} */ (new OffscreenCanvas(width, height).getContext("2d"));
  canvas.drawImage(await createImageBitmap(file), 0, 0, width, height);
  const pixels = canvas.getImageData(0, 0, width, height).data;
  const [area, channels] = [width * height, shape[axis]];
  const scale = port.type.includes("float") ? 255 : 1;
  const data = new Float32Array(shape[0] * area * channels).map((_, at) => {
    const pixel = 4 * ((axis === 1 ? at : Math.floor(at / channels)) % area);
    const [red, green, blue] = [pixels[pixel], pixels[pixel + 1], pixels[pixel + 2]];
    if (channels === 1) return Math.round(0.299 * red + 0.587 * green + 0.114 * blue) / scale;
    return pixels[pixel + ((axis === 1 ? Math.floor(at / area) : at) % 3)] / scale;
  });
  return { data, shape };
}
