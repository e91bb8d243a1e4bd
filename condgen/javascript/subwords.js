// Byte-pair subwords, as in data/tokenizers/subwords.py.

import { cached, checkLength, normalize, pattern, unspaced, word } from "./strings.js";

const [FIRST_BYTE, FIRST_PIECE] = [3, 259];
const JOINER = FIRST_BYTE + 0xff; // between a mark and a space, it takes the space away
const AFTER_LETTER = pattern()`(?!${unspaced})${word}$|\ufffd$`;
const [encoder, decoder] = [new TextEncoder(), new TextDecoder("utf-8", { ignoreBOM: true })];

export default class Subwords {
  stop = 1;
  unknown = 2;

  constructor({ tokenizer, lowercase }, { Tokenizer }) {
    this.lowercase = lowercase;
    const backend = new Tokenizer({ ...tokenizer, normalizer: null }, {});
    this.encodeWord = cached((word) => backend.encode(` ${word}`).ids); // no piece holds a space inside it
    /** @type {number[][]} */
    this.bytes = [];
    for (const [piece, id] of Object.entries(tokenizer.model.vocab)) {
      this.bytes[id] = id < FIRST_BYTE ? [] : id < FIRST_PIECE ? [id - FIRST_BYTE] : [...encoder.encode(piece)];
    }
  }

  encode(text) {
    const ids = [];
    for (const word of text && normalize(checkLength(text), this.lowercase).split(" ")) {
      for (const id of this.encodeWord(word)) ids.push(id);
    }
    return ids;
  }

  /** Each token starts at the character that holds its first byte, not counting a space before it. */
  locate(text) {
    const last = normalize(text, this.lowercase).length - 1;
    let [begun, next] = [-1, -1]; // where the latest character begins, and the one after it
    return this.encode(text).map((id) => {
      const bytes = this.bytes[id];
      const start = bytes[0] === 32 ? Math.min(next + 1, last) : (bytes[0] & 0xc0) === 0x80 ? begun : next;
      for (const byte of bytes) {
        if ((byte & 0xc0) !== 0x80) [begun, next] = [next, next + (byte < 0xf0 ? 1 : 2)];
      }
      return { id, start };
    });
  }

  decode(ids) {
    const spelt = [];
    for (const id of ids) spelt.push(...this.bytes[id]);
    const joins = (at) =>
      spelt[at] === 0xff &&
      spelt[at + 1] === 32 &&
      !AFTER_LETTER.test(decoder.decode(Uint8Array.from(spelt.slice(Math.max(at - 4, 0), at))));
    const joined = ids.includes(JOINER) ? spelt.filter((_, at) => !joins(at) && !joins(at - 1)) : spelt;
    return decoder.decode(new Uint8Array(joined)).replace(/^ /, "");
  }
}
