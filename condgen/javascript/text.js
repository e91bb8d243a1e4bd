// The featurizer of text, as in data/featurizers.py.

import { asText, checkLength, length, rstrip } from "./strings.js";

const WORD = /[\p{L}\p{Nl}\p{No}]+(?:['’][\p{L}\p{Nl}\p{No}]+)?/gu;
const UNKNOWN_COST = 4; // in tokens
const capitalized = (word) => word.replace(/^./u, (letter) => letter.toUpperCase());

export default class Text {
  constructor({ tokenizer, truecases }) {
    this.tokenizer = tokenizer;
    this.truecases = truecases;
  }

  featurize(value) {
    return { tokens: [...this.tokenizer.encode(this.#text(value)), this.tokenizer.stop] };
  }

  /** What each position would be as text, for a decoder to copy. */
  texts(value) {
    const text = this.#text(value);
    const starts = this.tokenizer.locate(text).map(({ start }) => start);
    return [...starts.map((start, index) => text.slice(start, starts[index + 1])), " "];
  }

  fields() {
    return [];
  }

  #text(value) {
    const text = checkLength(asText(value));
    const isUpper = this.truecases && !/[\p{Lowercase}\p{Lt}]/u.test(text) && /\p{Uppercase}/u.test(text);
    return isUpper && (text.match(WORD) ?? []).filter((word) => length(word) > 1).length > 1
      ? this.#truecase(text)
      : text;
  }

  /** Each word in the form that takes the fewest tokens, and of those the most frequent; unless little is saved. */
  #truecase(text) {
    const cost = (form) => {
      const ids = this.tokenizer.encode(form);
      const unknown = ids.filter((id) => id === this.tokenizer.unknown).length;
      return { form, tokens: ids.length + UNKNOWN_COST * unknown, rarity: ids.reduce((sum, id) => sum + id, 0) };
    };
    const recased = text.replace(WORD, (word, start) => {
      const lower = word.replaceAll("İ", "I").toLowerCase();
      const forms = [...[lower, lower.replaceAll("ss", "ß")].flatMap((form) => [form, capitalized(form)]), word];
      const [best] = forms.map(cost).sort((a, b) => a.tokens - b.tokens || a.rarity - b.rarity);
      const opensSentence = /(^|[.!?])$/.test(rstrip(text.slice(Math.max(start - 3, 0), start)));
      const capital = cost(capitalized(best.form));
      return opensSentence && capital.tokens <= best.tokens + 1 ? capital.form : best.form;
    });
    return 4 * cost(recased).tokens <= 3 * cost(text).tokens ? recased : text;
  }
}
