// Words and characters, as in data/tokenizers/words.py. Characters are words with the empty separator.

import { checkLength, normalize, strip, words } from "./strings.js";

export default class Words {
  stop = 1;
  unknown = 2;

  constructor({ tokens, lowercase, separator, split_punctuation }) {
    this.tokens = tokens;
    this.ids = new Map(tokens.map((token, id) => [token, id]).slice(this.unknown + 1));
    this.options = { lowercase, separator, split_punctuation };
  }

  encode(text) {
    return this.locate(checkLength(text)).map(({ id }) => id);
  }

  locate(given) {
    const text = normalize(given, this.options.lowercase);
    let cursor = 0;
    return this.#split(text).map((spelling) => {
      const bare = spelling.replace(/^\t|\t$/g, "") || spelling;
      const start = text.indexOf(bare, cursor);
      cursor = start + bare.length;
      return { id: this.ids.get(spelling) ?? this.unknown, spelling, start };
    });
  }

  /** `unseen` has the copied words whose ids lie past the vocabulary. */
  decode(ids, unseen) {
    const tokens = ids.map((id) => unseen.get(id) ?? this.tokens[id]);
    if (this.options.separator !== null) return tokens.join(this.options.separator);
    return tokens.join(" ").replaceAll(" \t", "").replaceAll("\t ", "").replaceAll("\t", "");
  }

  #split(text) {
    const { separator, split_punctuation } = this.options;
    if (separator !== null) return separator ? text.split(separator).map(strip).filter(Boolean) : [...text];
    return split_punctuation ? words(text).flatMap(peel) : words(text);
  }
}

/** Punctuation that is split off a word carries a tab on the side where it was attached. */
function peel(word) {
  const [, before, inner, after] = /^(\p{P}*)(\P{P}(?:.*\P{P})?)(\p{P}*)$/su.exec(word) ?? ["", "", word, ""];
  return [...Array.from(before, (mark) => `${mark}\t`), inner, ...Array.from(after, (mark) => `\t${mark}`)];
}
