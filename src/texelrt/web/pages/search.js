// search.html: ranks sentences by the cosine between their embeddings and the query's.
/** @import { Model } from "./texelrt.js" */
import { byId, loadModel, make, milliseconds, showError } from "./display.js";
import { WordPiece } from "./wordpiece.js";

const SHOWN = 8;

/** Each text's mean token state, at the length 1. */
class Embeddings {
  #model;
  #tokenizer;
  /** @type {Map<string, number[]>} */
  #known = new Map();

  /**
   * @param {Model} model
   * @param {WordPiece} tokenizer
   */
  constructor(model, tokenizer) {
    this.#model = model;
    this.#tokenizer = tokenizer;
  }

  /** @param {string[]} texts */
  async of(texts) {
    const [batch, length] = this.#model.sizes.map((size) => size.high);
    const missing = [...new Set(texts)].filter((text) => !this.#known.has(text));
    missing.sort((a, b) => a.length - b.length); // so that a batch needs little padding
    for (let at = 0; at < missing.length; at += batch) {
      await this.#embed(missing.slice(at, at + batch), length);
    }
    this.#known = new Map(texts.map((text) => [text, this.#known.get(text) ?? []]));
    return { vectors: texts.map((text) => this.#known.get(text) ?? []), fresh: missing.length };
  }

  /**
   * @param {string[]} texts
   * @param {number} most
   */
  async #embed(texts, most) {
    const rows = texts.map((text) => this.#tokenizer.encode(text, most));
    const length = Math.max(...rows.map((row) => row.length));
    const padded = (/** @type {(id: number) => number} */ value) => ({
      data: rows.flatMap((row) => [...row.map(value), ...Array(length - row.length).fill(0)]),
      shape: [rows.length, length],
    });
    const outputs = await this.#model.run({
      input_ids: padded((id) => id),
      attention_mask: padded(() => 1),
      token_type_ids: padded(() => 0),
    });
    const [{ data, shape }] = Object.values(outputs);
    for (const [row, text] of texts.entries()) {
      const sums = Array(shape[2]).fill(0);
      for (let at = 0; at < rows[row].length * shape[2]; at++) {
        sums[at % shape[2]] += data[row * length * shape[2] + at];
      }
      const size = Math.hypot(...sums);
      this.#known.set(
        text,
        sums.map((sum) => sum / size),
      );
    }
  }
}

/** @param {Embeddings} embeddings */
async function search(embeddings) {
  const lines = /** @type {string} */ (byId("sentences").value).split("\n");
  const sentences = lines.map((line) => line.trim()).filter(Boolean);
  const [query, start] = [byId("query").value.trim(), performance.now()];
  const { vectors, fresh } = await embeddings.of([query, ...sentences]);
  const ranked = (query ? sentences : []).map((text, at) => ({
    text,
    score: vectors[at + 1].reduce((sum, value, i) => sum + value * vectors[0][i], 0),
  }));
  ranked.sort((a, b) => b.score - a.score);
  const items = ranked.slice(0, SHOWN).map(({ text, score }) => {
    const figure = make("span", { className: "quiet" }, score.toFixed(3));
    const item = make("li", { className: "card" }, make("span", {}, text), figure);
    item.style.setProperty("--share", `${100 * Math.max(0, score)}%`);
    return item;
  });
  byId("results").replaceChildren(...items);
  const took = milliseconds(performance.now() - start);
  if (fresh)
    byId("times").textContent = `Embedded ${fresh} new ${fresh > 1 ? "texts" : "text"} in ${took}`;
}

async function start() {
  const { query, sentences, vocabulary } = await (await fetch("./search.json")).json();
  byId("query").value = query;
  byId("sentences").value = sentences.join("\n");
  const embeddings = new Embeddings(await loadModel(), new WordPiece(vocabulary));
  let [isBusy, isStale] = [false, false];

  // What is typed during a search waits for it, and is searched once.
  async function refresh() {
    isStale = true;
    if (isBusy) return;
    for (isBusy = true; isStale; ) {
      isStale = false;
      await search(embeddings).then(() => showError(null), showError);
    }
    isBusy = false;
  }

  byId("query").oninput = byId("sentences").oninput = refresh;
  await refresh();
}

start().catch(showError);
