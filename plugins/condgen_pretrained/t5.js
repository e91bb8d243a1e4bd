// T5's tokenizer, with the characters that training added to it, as in tokenizer.py.

import { checkLength, normalize, pattern, refuse, space, strip } from "./strings.js";

const UNKNOWN = "\u{10fffd}"; // in no vocabulary
const ODD_SPACE = pattern("g")`(?! )${space}|(?<=^|${space}) | (?=${space}|$)`;

export default class T5 {
  constructor({ tokenizer, characters, added, special, ...settings }, { Tokenizer }) {
    this.backend = new Tokenizer({ ...tokenizer, normalizer: null, added_tokens: [], post_processor: null }, {});
    this.backend.model.fuse_unk = false; // so that each unknown character stays a token
    this.standIns = new Map(Object.entries(characters.stand_ins));
    this.foreign = new Set(characters.foreign);
    this.added = added;
    this.special = new Set([...special, settings.unknown]);
    this.pieces = tokenizer.model.vocab.map(([piece]) => piece.replaceAll("▁", " "));
    this.settings = settings;
    this.stop = settings.stop;
    this.unknown = settings.unknown;
  }

  /** A word after added white space, such as a line break, keeps its usual tokens. */
  encode(given) {
    const text = normalize(checkLength(given), this.settings.lowercase);
    const parts = [];
    let start = 0;
    for (const { 0: gap, index } of text.matchAll(ODD_SPACE)) {
      if (!this.added.includes(gap)) continue;
      parts.push(this.#encodeWords(text.slice(start, index)), this.#addedId(gap));
      start = index + 1;
    }
    return [...parts.flat(), ...this.#encodeWords(text.slice(start))];
  }

  decode(ids) {
    const written = (id) => (this.special.has(id) && id !== this.unknown ? "" : (this.pieces[id] ?? ""));
    const { model_size } = this.settings;
    if (ids.some((id) => id >= model_size)) {
      const after = (text, id) => (strip(text.slice(-1)) ? written(id) : written(id).replace(/^ /, ""));
      return ids.reduce((text, id) => text + (this.added[id - model_size] ?? after(text, id)), "");
    }
    const text = ids.map(written).join("");
    return ids.includes(this.unknown) ? strip(text) : text.replace(/^ {1,2}/, "");
  }

  /** Each character that the model lacks reaches its tokenizer as a paraphrase, or as `UNKNOWN`. */
  #encodeWords(text) {
    const lacking = [];
    const plain = text.replace(/[^ ]/gu, (character) => {
      const standIn = this.#standIn(character);
      if (standIn === UNKNOWN) lacking.push(this.#addedId(character));
      return standIn;
    });
    const { ids, tokens } = this.backend.encode(plain.replaceAll("\x85", " ")); // white space, but not to \s
    const idOf = (letter) =>
      letter === UNKNOWN ? lacking.shift() : (this.backend.token_to_id(letter) ?? this.unknown);
    // A special token that was typed is spelt letter by letter.
    return ids.flatMap((id, at) => (this.special.has(id ?? this.unknown) ? Array.from(tokens[at], idOf) : id));
  }

  #standIn(character) {
    if (this.standIns.has(character) || this.settings.for_targets) return this.standIns.get(character) ?? UNKNOWN;
    const code = character.codePointAt(0);
    if (code >> 17 === 1) refuse(`the rare ideograph '${character}' is read only by condgen in Python. Remove it.`);
    const name = `u+${code.toString(16).padStart(4, "0")}`;
    return [...name].every((letter) => this.standIns.get(letter) === letter) ? ` ${name} ` : UNKNOWN;
  }

  #addedId(character) {
    return this.added.includes(character) ? this.settings.model_size + this.added.indexOf(character) : this.unknown;
  }
}
