// BERT's uncased tokenizer.

const CONTROL = /(?![\t\n\r])[\p{Cc}\p{Cf}\p{Co}\ufffd]/gu;
const ALONE =
  /[!-/:-@[-`{-~\p{P}\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\u{20000}-\u{2ceaf}\u{2f800}-\u{2fa1f}]/gu;
const LONGEST_WORD = 100;

export class WordPiece {
  #ids;

  /** @param {string[]} vocabulary */
  constructor(vocabulary) {
    this.#ids = new Map(vocabulary.map((piece, id) => [piece, id]));
  }

  /**
   * @param {string} text
   * @param {number} most tokens, with the two that mark the ends
   */
  encode(text, most) {
    const bare = text
      .replace(CONTROL, "")
      .normalize("NFD")
      .replace(/\p{Mn}/gu, "");
    const lower = [...bare].map((letter) => letter.toLowerCase()).join("");
    const words = lower.replace(ALONE, " $& ").match(/\S+/gu) ?? [];
    const pieces = words.flatMap((word) => this.#split([...word])).slice(0, most - 2);
    return ["[CLS]", ...pieces, "[SEP]"].map((piece) => Number(this.#ids.get(piece)));
  }

  /**
   * Takes the longest known piece, again and again.
   * @param {string[]} letters
   */
  #split(letters) {
    /** @type {string[]} */
    const pieces = [];
    for (let start = 0, end = letters.length; start < letters.length; ) {
      if (end === start || letters.length > LONGEST_WORD) return ["[UNK]"];
      const piece = (start ? "##" : "") + letters.slice(start, end).join("");
      if (this.#ids.has(piece)) {
        pieces.push(piece);
        [start, end] = [end, letters.length];
      } else end--;
    }
    return pieces;
  }
}
