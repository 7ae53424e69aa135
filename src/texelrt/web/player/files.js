/** @import { DataFile, Manifest } from "./format.js" */
import { fault, messageOf } from "./errors.js";

/** Of the folder's format. The second added WebGL passes with several targets. */
const VERSIONS = [1, 2];
const CACHE = "texelrt";

/**
 * @param {URL} url
 * @param {RequestInit} options
 */
async function request(url, options) {
  const response = await fetch(url, options).catch((error) => {
    const cure = url.protocol === "file:" ? "; serve the folder over HTTP" : "";
    throw fault("ModelError", `cannot fetch ${url}: ${messageOf(error)}${cure}`);
  });
  if (!response.ok) throw fault("ModelError", `cannot fetch ${url}: status ${response.status}`);
  return response;
}

/**
 * @param {URL} url
 * @returns {Promise<Manifest>}
 */
export async function fetchManifest(url) {
  // A stale copy would name files that a newer export has removed.
  const response = await request(url, { cache: "no-store" });
  const manifest = await response.json().catch(() => null);
  if (manifest?.format !== "texelrt-web") {
    throw fault("ModelError", `${url} is not the model.json of an export, or is cut off`);
  }
  if (!VERSIONS.includes(manifest.version)) {
    const versions = `has format version ${manifest.version}, and this player reads ${VERSIONS.join(" and ")}`;
    throw fault("ModelError", `${url} ${versions}; use the texelrt.js in its folder`);
  }
  return manifest;
}

/** Fetches an export's files, and keeps them in the browser's cache by their content. */
export class Files {
  #base;
  #onBytes;
  #stop = new AbortController();
  /** Only secure pages have a cache, and a private window may refuse it. */
  #cache = (async () => caches.open(CACHE))().catch(() => null);

  /**
   * @param {URL} base
   * @param {(bytes: number) => void} onBytes
   */
  constructor(base, onBytes) {
    this.#base = base;
    this.#onBytes = onBytes;
  }

  abort() {
    this.#stop.abort();
  }

  /** @param {DataFile} file */
  async get(file) {
    const url = new URL(file.path, this.#base);
    const key = `${url.origin}/.texelrt/${file.sha256}`;
    const cache = await this.#cache;
    const kept = await cache
      ?.match(key)
      .then((response) => response?.arrayBuffer())
      .catch(() => null);
    if (kept?.byteLength === file.bytes) {
      this.#onBytes(file.bytes);
      return new Uint8Array(kept);
    }
    const bytes = await this.#download(url, file);
    cache?.put(key, new Response(bytes)).catch(() => {}); // a full cache costs only time
    return bytes;
  }

  /**
   * @param {URL} url
   * @param {DataFile} file
   */
  async #download(url, file) {
    // The browser's own cache would hold a second copy, and keep a damaged one.
    const cache = (await this.#cache) ? "no-store" : "default";
    const reader = (await request(url, { signal: this.#stop.signal, cache })).body?.getReader();
    const bytes = new Uint8Array(file.bytes);
    let length = 0;
    while (length <= file.bytes) {
      const chunk = (await reader?.read().catch(() => null))?.value;
      if (!chunk) break;
      if (length + chunk.length <= file.bytes) {
        bytes.set(chunk, length);
        this.#onBytes(chunk.length);
      }
      length += chunk.length;
    }
    if (length < file.bytes) {
      throw fault("ModelError", `${url} is cut off: it has ${length} of ${file.bytes} bytes`);
    }
    if (length > file.bytes || !(await hasDigest(bytes, file.sha256))) {
      throw fault("ModelError", `${url} is damaged: it is not the file that was exported`);
    }
    return bytes;
  }
}

/**
 * A page that is not secure cannot compute one.
 * @param {Uint8Array<ArrayBuffer>} bytes
 * @param {string} sha256
 */
async function hasDigest(bytes, sha256) {
  if (!crypto.subtle) return true;
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  return [...digest].map((byte) => byte.toString(16).padStart(2, "0")).join("") === sha256;
}
