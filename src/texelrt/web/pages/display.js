// What both pages share. Whatever comes from a model or a file is added as text.
import { load } from "./texelrt.js";

export const BACKEND_NAMES = { webgpu: "WebGPU", webgl: "WebGL 2" };

/**
 * @param {string} id
 * @returns {any}
 */
export function byId(id) {
  return document.getElementById(id);
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, unknown>} properties
 * @param {(Node | string)[]} children
 */
export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** @param {number} time */
export function milliseconds(time) {
  return `${time.toLocaleString("en", { maximumFractionDigits: time < 100 ? 1 : 0 })} ms`;
}

/** @param {unknown} error */
export function showError(error) {
  byId("error").hidden = !error;
  byId("error").textContent = error instanceof Error ? error.message : "";
  if (error) byId("error").scrollIntoView({ block: "nearest" });
}

/** Loads the folder's model on the back end that the page's URL names, and shows how it goes. */
export async function loadModel() {
  const start = performance.now();
  const backend = /** @type {any} */ (new URLSearchParams(location.search).get("backend"));
  byId("status").textContent = "Loading";
  try {
    const model = await load("./model.json", {
      backend: backend ?? "auto",
      onProgress({ loaded, total }) {
        Object.assign(byId("progress"), { max: total, value: loaded });
        const sizes = `${(loaded / 1e6).toFixed(1)} of ${(total / 1e6).toFixed(1)} MB`;
        byId("status").textContent = loaded < total ? `Loading ${sizes}` : "Compiling shaders";
      },
    });
    const took = milliseconds(performance.now() - start);
    byId("status").textContent = `On ${BACKEND_NAMES[model.backend]}, loaded in ${took}`;
    return model;
  } catch (error) {
    byId("status").textContent = "The model could not be loaded";
    throw error;
  } finally {
    byId("progress").hidden = true;
  }
}
