// index.html: runs the folder's model on random values or on files.
/** @import { Model, Output, Port, Size } from "./texelrt.js" */
import { byId, loadModel, make, milliseconds, showError } from "./display.js";
import { channelAxis, fileInput, randomInput } from "./values.js";

const SHOWN = 12;
const LARGEST = 5;

/**
 * @param {Port} port
 * @param {(Node | string)[]} children
 */
function card({ name, type, shape }, ...children) {
  const sizes = shape?.map((size) => size ?? "?").join(", ") ?? "…";
  const kind = make("p", { className: "quiet" }, `${type} [${sizes}]`);
  return make("section", { className: "card" }, make("h3", {}, name), kind, ...children);
}

/** @param {Size} size */
function sizeField({ name, low, high, step }) {
  const start = high > 8 ? low + step * Math.floor((high - low) / step / 4) : Math.max(low, step);
  const [min, max, value] = [low, high, start].map(String);
  const field = make("input", { type: "number", min, max, step: `${step}`, value, required: true });
  const span = make("span", { className: "quiet" }, `${low} to ${high}`);
  byId("sizes").append(make("label", {}, name, field, span));
  return field;
}

/** @param {Port} port */
function filePicker(port) {
  const pictures = channelAxis(port) >= 0;
  const accept = `.npy,.json${pictures ? ",image/*" : ""}`;
  const picker = make("input", { type: "file", accept, ariaLabel: `A file for ${port.name}` });
  const kinds = pictures ? "a picture, a .npy or a .json file" : "a .npy or a .json file";
  const hint = make("p", { className: "quiet" }, `Random, or from ${kinds}`);
  byId("inputs").append(card(port, picker, hint));
  return picker;
}

/** @param {number | bigint} value */
function short(value) {
  return typeof value === "bigint" || Number.isInteger(value) ? `${value}` : value.toPrecision(4);
}

/**
 * @param {string} name
 * @param {Output} output
 */
function resultCard(name, { data, shape, type }) {
  /** @type {number[]} */
  let largest = [];
  let [least, sum] = [0, 0];
  for (let at = 0; at < data.length; at++) {
    sum += Number(data[at]);
    if (data[at] < data[least]) least = at;
    if (largest.length < LARGEST || data[at] > data[largest[LARGEST - 1]]) {
      largest = [...largest, at]
        .sort((a, b) => Number(data[b]) - Number(data[a]))
        .slice(0, LARGEST);
    }
  }
  const first = [...data.subarray(0, SHOWN)].map(short).join(", ");
  const lines = [make("p", {}, make("code", {}, first + (data.length > SHOWN ? ", …" : "")))];
  if (data.length > 1) {
    const top = largest.map((at) => `${short(data[at])} at ${at}`).join(", ");
    const facts = `Least ${short(data[least])}, mean ${short(sum / data.length)}. Largest: ${top}`;
    lines.push(make("p", { className: "quiet" }, facts));
  }
  const save = make("a", { href: "", download: `${name}.json` }, "Save as JSON");
  save.onclick = () => {
    const values = [...data].map((value) => (Number.isFinite(Number(value)) ? value : null));
    const text = `{"shape": [${shape}], "data": [${values.map(String)}]}`;
    URL.revokeObjectURL(save.href);
    save.href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  };
  return card({ name, type, shape }, ...lines, save);
}

/**
 * A file decides the sizes that it shares with the random inputs.
 * @param {Model} model
 * @param {Map<string, HTMLInputElement>} fields
 * @param {HTMLInputElement[]} pickers
 */
async function gather(model, fields, pickers) {
  const fieldOf = (/** @type {unknown} */ size) => fields.get(/** @type {string} */ (size));
  const shapeOf = (/** @type {Port} */ port) =>
    (port.shape ?? []).map((size) => Number(fieldOf(size)?.value ?? size));
  const picked = new Map();
  for (const [at, port] of model.inputs.entries()) {
    const file = pickers[at].files?.[0];
    if (!file) continue;
    const input = await fileInput(file, port, shapeOf(port));
    picked.set(port, input);
    for (const [axis, value] of (input.shape ?? []).entries()) {
      const field = fieldOf(port.shape?.[axis]);
      if (field && value >= +field.min && value <= +field.max) field.value = `${value}`;
    }
  }
  return Object.fromEntries(
    model.inputs.map((port) => [port.name, picked.get(port) ?? randomInput(port, shapeOf(port))]),
  );
}

/** @param {Model} model */
function show(model) {
  document.title = byId("name").textContent = model.name || document.title;
  const fields = new Map(model.sizes.map((size) => [size.name, sizeField(size)]));
  const pickers = model.inputs.map(filePicker);
  byId("outputs").append(...model.outputs.map((port) => card(port)));
  for (const [key, source] of Object.entries(model.shaders)) {
    const summary = make("summary", { title: key }, key);
    byId("shaders").append(make("details", {}, summary, make("pre", {}, source)));
  }
  /** @type {string[]} */
  const times = [];
  byId("form").onsubmit = async (/** @type {Event} */ event) => {
    event.preventDefault();
    byId("run").disabled = true;
    showError(null);
    try {
      const inputs = await gather(model, fields, pickers);
      const start = performance.now();
      const outputs = Object.entries(await model.run(inputs));
      times.unshift(milliseconds(performance.now() - start));
      const earlier = times.length > 1 ? `; before that ${times.slice(1, 4).join(", ")}` : "";
      byId("times").textContent = `Ran in ${times[0]}${earlier}`;
      byId("outputs").replaceChildren(...outputs.map((output) => resultCard(...output)));
    } catch (error) {
      showError(error);
    } finally {
      byId("run").disabled = false;
    }
  };
  byId("main").hidden = false;
}

loadModel().then(show).catch(showError);
