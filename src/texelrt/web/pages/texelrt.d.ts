export type Backend = "webgpu" | "webgl";

/** Floats of every width are a Float32Array, and booleans a Uint8Array. */
export type Data =
  | Float32Array<ArrayBuffer>
  | Int8Array<ArrayBuffer>
  | Uint8Array<ArrayBuffer>
  | Int16Array<ArrayBuffer>
  | Uint16Array<ArrayBuffer>
  | Int32Array<ArrayBuffer>
  | Uint32Array<ArrayBuffer>
  | BigInt64Array<ArrayBuffer>
  | BigUint64Array<ArrayBuffer>;

export interface Port {
  name: string;
  /** As NumPy names it: "float32", "int64", "bool". */
  type: string;
  /** For each axis a number, the name of one of the model's `sizes`, or null if it is neither. */
  shape: (number | string | null)[] | null;
}

/** A size that was exported with a range. */
export interface Size {
  name: string;
  low: number;
  high: number;
  step: number;
}

export interface Input {
  /** In row-major order. */
  data: ArrayLike<number | bigint | boolean>;
  /** It may be left out where the model fixes it. */
  shape?: readonly number[];
}

export interface Output {
  data: Data;
  shape: number[];
  type: string;
}

export interface Options {
  /** "auto" takes WebGPU, and else WebGL 2. */
  backend?: Backend | "auto";
  /** Logs shaders: "all", or comma-separated words matched against their keys. */
  printShader?: string;
  /** Called as the download goes on, with bytes. */
  onProgress?: (progress: { loaded: number; total: number }) => void;
}

export interface Model {
  readonly name: string;
  readonly inputs: Port[];
  readonly outputs: Port[];
  readonly sizes: Size[];
  readonly backend: Backend;
  /** Each shader's source, by its key. */
  readonly shaders: Record<string, string>;
  /** Calls that overlap take turns. The inputs are copied before it returns. */
  run(inputs: Record<string, Input>): Promise<Record<string, Output>>;
  /** Gives the device's memory back, once the runs that were asked for have ended. */
  dispose(): void;
}

/** Rejects with an error named "OptionError", "ModelError" or "DeviceError". */
export function load(url: string | URL, options?: Options): Promise<Model>;
