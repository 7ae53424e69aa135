// The exported folder's format, version 1. It is private to a folder and the player in it.
// A `Row` is the number of a row in a plan's `sizes`: a size that may change from run to run.

import type { Data, Port, Size } from "../pages/texelrt.js";

export type Row = number;

/** `model.json` */
export interface Manifest {
  format: "texelrt-web";
  version: number;
  texelrt: string;
  name: string;
  precision: string;
  sizes: Size[];
  inputs: (Port & { shape: (number | string)[] })[];
  outputs: Port[];
  backends: Record<string, Bundle | undefined>;
}

export interface DataFile {
  path: string;
  bytes: number;
  sha256: string;
}

/** All that one back end downloads. */
export interface Bundle {
  /** A `Program`, as JSON. */
  program: DataFile;
  /** `texel` is the bytes in a texel, and `grid` the width and height, of a texture. */
  weights: { bytes: number; texel: number; grid: number[] }[];
  pieces: (DataFile & { parts: [weight: number, to: number, from: number, bytes: number][] })[];
  longestEdge?: number;
}

export interface Program {
  shaders: Record<string, Shader>;
  /** A run takes the first whose guards all hold. */
  plans: Plan[];
}

export interface Shader {
  source: string;
  bindings: { name: string; writes: boolean }[];
}

export type Formula =
  | ["size", number]
  | ["sum", ...[factor: number, ...rows: Row[]][]]
  | ["quotient", Row, Row]
  | ["root", Row]
  | ["lookup", Record<string, number>, ...Row[]];

export interface Plan {
  sizes: Formula[];
  guards: [Row, "==" | "!=" | ">=" | ">" | "<", number][];
  slots: Slot[];
  steps: Step[];
  /** A tensor that no binding holds is cut into parts. The input -1 is the random state. */
  inputs: (Part & { input: number })[];
  outputs: { shape: Row[]; parts: Part[] }[];
}

export interface Part {
  slot: number;
  starts: number[];
}

/** A stored tensor. A weight has only its number, and only a texture has the last four. */
export interface Slot {
  weight?: number;
  shape: Row[];
  type: string;
  bytes: Row;
  /** From the outermost. Those left out are always 1. */
  axes?: number[];
  /** Whether a texel holds 2x2 elements of the last two of `axes`. */
  packed?: boolean;
  texel: number;
  grid: Row[];
}

export interface Step {
  shader: string;
  /** For each binding. null is the status word, whose values from 1 on mean `errors`. */
  slots: (number | null)[];
  uniforms: Row[];
  grid: Row[];
  work: Row;
  errors: string[];
}

/** What the player asks of WebGPU and of WebGL. */
export interface Device {
  compile(key: string, shader: Shader): Promise<void>;
  upload(weight: number, offset: number, bytes: Uint8Array<ArrayBuffer>): void;
  /** Rejects if something has gone wrong since the device was opened. */
  loaded(): Promise<void>;
  /** Takes the contents of each of the plan's input slots, and gives those of the `wanted` ones. */
  run(plan: Plan, sizes: number[], inputs: Data[], wanted: number[]): Promise<ArrayBuffer[]>;
  dispose(): void;
}
