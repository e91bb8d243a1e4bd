// Byte-pair subwords, as in data/tokenizers/subwords.py.

import { checkLength, normalize, pattern, unspaced, word } from "./strings.js";

const [FIRST_BYTE, FIRST_PIECE] = [3, 259];
const JOINER = FIRST_BYTE + 0xff; // between a mark and a space, it takes the space away
const AFTER_LETTER = pattern()`(?!${unspaced})${word}$|\ufffd$`;
const [encoder, decoder] = [new TextEncoder(), new TextDecoder("utf-8", { ignoreBOM: true })];

export default class Subwords {
  stop = 1;
  unknown = 2;

  constructor({ tokenizer, lowercase }, { Tokenizer }) {
    this.lowercase = lowercase;
    this.backend = new Tokenizer(tokenizer, {});
    /** @type {number[][]} */
    this.bytes = [];
    for (const [piece, id] of Object.entries(tokenizer.model.vocab)) {
      this.bytes[id] = id < FIRST_BYTE ? [] : id < FIRST_PIECE ? [id - FIRST_BYTE] : [...encoder.encode(piece)];
    }
  }

  encode(text) {
    return text ? this.backend.encode(normalize(checkLength(text), this.lowercase)).ids : [];
  }

  /** Each token starts at the character that holds its first byte, not counting a space before it. */
  locate(text) {
    const ids = this.encode(text);
    const starts = []; // for each byte, the first of which is the space that is put before a text
    let index = -1;
    for (const character of ` ${normalize(text, this.lowercase)}`) {
      starts.push(...Array(character < "\x80" ? 1 : encoder.encode(character).length).fill(index));
      index += character.length;
    }
    let offset = 0;
    return ids.map((id) => {
      const first = Math.min(offset + Number(this.bytes[id][0] === 32), starts.length - 1);
      offset += this.bytes[id].length;
      return { id, start: starts[first] };
    });
  }

  decode(ids) {
    const spelt = ids.flatMap((id) => this.bytes[id]);
    const joins = (at) =>
      spelt[at] === 0xff &&
      spelt[at + 1] === 32 &&
      !AFTER_LETTER.test(decoder.decode(Uint8Array.from(spelt.slice(Math.max(at - 4, 0), at))));
    const joined = ids.includes(JOINER) ? spelt.filter((_, at) => !joins(at) && !joins(at - 1)) : spelt;
    return decoder.decode(Uint8Array.from(joined)).replace(/^ /, "");
  }
}
