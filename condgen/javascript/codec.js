// From an input to the graph's arrays, and from ids to text, as in data/facts.py and data/codec.py.

import { SEAM, asText, blank, closest, fieldName, isBlank, isObject, isPlain } from "./strings.js";
import { lstrip, pattern, refuse, strip } from "./strings.js";

const FINAL_MARK = pattern()`(?<!\p{Sentence_Terminal})\p{Sentence_Terminal}+(${blank}*)$`;
const strings = (value) => (typeof value === "object" ? Object.values(value ?? {}).flatMap(strings) : [value]);

export class Codec {
  /** `sources` have a `name` and a `featurizer`; `manifest` is exported.json. */
  constructor(sources, tokenizer, manifest) {
    this.sources = sources;
    this.tokenizer = tokenizer;
    this.manifest = manifest;
    this.facts = manifest.data;
  }

  /** Whether the input gets the empty output. `{}` does not, where the model requires fields. */
  isBlank(input) {
    checkValue(input);
    const requiresFields = Object.values(this.facts.required).some((fields) => fields.length);
    const isEmptyTable = requiresFields && isObject(input) && !Object.keys(input).length;
    return this.sources.length > 0 && isBlank(input) && !isEmptyTable;
  }

  /** The input's `arrays` by the graph's names, with what it takes to decode and to judge its outputs. */
  encode(input) {
    const { tokenizer, manifest } = this;
    const item = { arrays: {}, ids: [], unseen: new Map(), copyable: "", given: "" };
    const copyable = [];
    this.#values(input).forEach((given, index) => {
      const { name, featurizer } = this.sources[index];
      const value = this.#conform(given, name, featurizer, index === 0);
      const arrays = featurizer.featurize(value);
      item.ids = item.ids.concat(arrays.tokens);
      if (manifest.copies) Object.assign(arrays, this.#slots(featurizer.texts(value), item.unseen));
      if (tokenizer.spans) copyable.push(featurizer.cellTexts?.(value) ?? [strip(featurizer.texts(value).join(""))]);
      for (const key in arrays) item.arrays[`${name || "source"}.${key}`] = arrays[key];
    });
    if (tokenizer.spans) {
      item.copyable = copyable.map((cells) => cells.join(`${SEAM} `)).join(`${SEAM} `);
      item.given = strings(input)
        .filter((part) => typeof part === "string")
        .map(asText)
        .join(SEAM);
      Object.assign(item.arrays, tokenizer.spans(item.copyable));
    }
    return item;
  }

  decode(item, ids) {
    if (this.tokenizer.spans) return this.tokenizer.decodeRecord(ids, item.copyable, item.given);
    return this.tokenizer.decode(ids, new Map(Array.from(item.unseen, ([word, id]) => [id, word])));
  }

  /** The most tokens in the output for an input of so many positions. */
  limit(size, { max_length, max_length_ratio, min_length }) {
    const { longest_target, longest_source, piecewise } = this.facts;
    let usual = Math.floor((longest_target * 5) / 4) + 5;
    if (longest_source && size > longest_source)
      usual = Math.floor((usual * (2 * size - longest_source)) / longest_source);
    usual = usual < 100_000 ? Math.max(usual, piecewise ? 2 * size : 0) : 100_000;
    if (max_length_ratio !== null) usual = roundToEven(max_length_ratio * size) + 5;
    const [positions, step] = this.manifest.target_positions ?? [Infinity, 0];
    const room = positions - step * Math.max(size - 1, 0) - 1;
    if (room < Math.max(min_length, 1)) refuse(`the decoder has room for only ${room} tokens beside it. Shorten it.`);
    return Math.min(max_length ?? Math.max(usual, min_length), room, 100_000);
  }

  /** The input's value for each source. */
  #values(input) {
    const names = this.sources.map(({ name }) => name);
    if (!names[0]) return names.map(() => input);
    if (typeof input === "string" && input.split("\t").length === names.length) return input.split("\t");
    if (!isObject(input)) refuse(`this model has the sources ${names.join(", ")}. Give an object of them.`);
    return names.map((name) => {
      const keys = Object.keys(input).filter((key) => fieldName(key) === fieldName(name));
      if (!Object.hasOwn(input, name) && keys.length !== 1) refuse(`there is no field '${name}'. Add it, spelt so.`);
      return input[Object.hasOwn(input, name) ? name : keys[0]];
    });
  }

  /** The value in the training data's letter case and final punctuation. Refuses one that lacks what every row had. */
  #conform(given, name, featurizer, isFirst) {
    const { required, lowercase, unpunctuated } = this.facts;
    if (Object.hasOwn(required, name)) {
      if (name && isBlank(given)) refuse(`the source '${name}' is blank, and no training row left it so. Fill it in.`);
      const present = featurizer.fields(given);
      const missing = required[name].filter((field) => !present.includes(field));
      if (missing.length) {
        const similar = closest(
          missing[0],
          present.filter((field) => !required[name].includes(field)),
        );
        const remedy = similar ? `Is '${similar}' misspelt?` : "Fill it in, or train on rows that lack it too.";
        refuse(`the input has no value for '${missing.join("', '")}', which every training row had. ${remedy}`);
      }
    }
    const value = lowercase.includes(name) ? lowercased(given) : given;
    const mark = unpunctuated && isFirst && typeof value === "string" && FINAL_MARK.exec(value);
    return mark && strip(value.slice(0, mark.index)) ? value.slice(0, mark.index) + mark[1] : value;
  }

  /** What a decoder can copy from positions with these `texts`. A word that it lacks is added to `unseen`. */
  #slots(texts, unseen) {
    const text = texts.join("");
    const indent = text.length - lstrip(text).length;
    const [tokens, positions] = [[], []];
    let [position, end] = [0, texts[0].length];
    for (const { id, spelling, start } of this.tokenizer.locate(strip(text))) {
      const isUnknown = id === this.tokenizer.unknown;
      if (isUnknown && !unseen.has(spelling)) unseen.set(spelling, this.manifest.vocabulary_size + unseen.size);
      while (end <= indent + start && position < texts.length - 1) end += texts[++position].length;
      tokens.push(isUnknown ? unseen.get(spelling) : id);
      positions.push(position);
    }
    return { "copy.tokens": [...tokens, 0], "copy.positions": [...positions, 0] };
  }
}

/** Refuses what JSON could not hold, such as a Date or a Map, which would otherwise pass for an empty table. */
function checkValue(value, depth = 0) {
  if (value == null || isPlain(value)) return;
  const kind = Object.prototype.toString.call(value).slice(8, -1);
  if (kind !== "Object" && kind !== "Array") refuse(`it holds a ${kind}. Give strings, numbers, arrays and objects.`);
  if (depth > 64) refuse("it is nested more than 64 deep. Flatten it.");
  for (const inner of Object.values(value)) checkValue(inner, depth + 1);
}

function lowercased(value) {
  if (Array.isArray(value)) return value.map(lowercased);
  if (isObject(value)) return Object.fromEntries(Object.entries(value).map(([key, inner]) => [key, lowercased(inner)]));
  return typeof value === "string" ? value.toLowerCase() : value;
}

function roundToEven(number) {
  return number % 2 === 0.5 ? Math.floor(number) : Math.round(number);
}
