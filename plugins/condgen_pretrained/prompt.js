// A text or a table within a pretrained model's prompt, as in `TextInputs` of featurizer.py.

import { TRIPLE, compare, readCells } from "./cells.js";
import { asText, grouped, isPlain, refuse, words } from "./strings.js";

export default class Prompt {
  constructor({ tokenizer, ...settings }) {
    this.tokenizer = tokenizer;
    this.settings = settings;
  }

  featurize(value) {
    const { tokenizer, settings } = this;
    const [text] = this.texts(value);
    const ids = tokenizer.encode(settings.before + text + settings.after);
    const { name } = tokenizer.settings;
    const isForeign = (letter) => tokenizer.foreign.has(letter);
    if (2 * [...text].filter(isForeign).length > (text.match(/\p{L}/gu) ?? []).length) {
      const word = words(text).find((word) => [...word].some(isForeign));
      refuse(`${name} cannot read the script of '${word.slice(0, 40)}'. Choose a multilingual model.`);
    }
    if (ids.includes(tokenizer.unknown)) {
      const character = [...text].find((character) => tokenizer.encode(character).includes(tokenizer.unknown));
      refuse(`The tokenizer of ${name} cannot spell '${character}' in an input. Remove it, or choose another model.`);
    }
    const tokens = [...settings.ids_before, ...ids, ...settings.ids_after];
    if (tokens.length > settings.max_tokens) {
      refuse(
        `the input has ${grouped(tokens.length)} tokens, and ${name} reads ${grouped(settings.max_tokens)}. Shorten it.`,
      );
    }
    return { tokens: tokens.length ? tokens : [tokenizer.stop] };
  }

  /** The whole text as one. A table reads "name: The Eagle | food: French", with a semicolon between records. */
  texts(value) {
    if (this.#isProse(value)) return [asText(value)];
    const records = [];
    readCells(value).forEach((cell, index, cells) => {
      if (!index || compare(cell.entity, cells[index - 1].entity)) records.push([]);
      records.at(-1).push(cell);
    });
    return [asText(records.map(recordText).join("; "))];
  }

  fields(value) {
    return this.#isProse(value) ? [] : [...new Set(readCells(value).map(({ field }) => field))];
  }

  #isProse(value) {
    const isTable = () => readCells(value).some(({ field }) => field !== "value");
    return [value].flat().every(isPlain) && !(this.settings.reads_tables && isTable());
  }
}

function recordText(cells) {
  const triple = TRIPLE.map((part) => cells.find(({ name }) => name === part)?.value);
  const isTriple = cells.length === 3 && triple.every(Boolean);
  return (isTriple ? triple : cells.map(({ field, value }) => `${field}: ${value}`)).join(" | ");
}
