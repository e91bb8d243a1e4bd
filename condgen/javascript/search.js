// Checks a call's settings, and runs the graph on batches of inputs, as in inference/onnx_backend.py.

import { closest, isObject, refuse } from "./strings.js";

const BATCH_POSITIONS = 16_000; // of the sources, times the beam
const INTEGERS = {
  beam: [1, 10_000],
  n_best: [1, 10_000],
  min_length: [0, 100_000],
  max_length: [1, 100_000],
  no_repeat_ngram: [0, 100_000],
  batch_size: [1, Infinity],
};
const FLOATS = { margin: [0, Infinity], length_penalty: [0, 10], max_length_ratio: [0.001, 100] };
const RANGES = { ...INTEGERS, ...FLOATS };
const ARRAYS = { int64: BigInt64Array, float32: Float32Array, bool: Uint8Array };

/** The `stored` settings with those `given`. Null restores one of condgen's own `defaults`. */
export function checkSettings(given, stored, defaults, writesRecords) {
  if (!isObject(given)) refuse("The settings must be an object, such as { beam: 4 }.");
  const { sentences = null, ...changes } = given;
  if (sentences !== null && sentences !== false) refuse("sentences may only be false, to search each input whole.");
  const names = Object.keys(RANGES);
  for (const name of Object.keys(changes).filter((name) => !names.includes(name))) {
    const meant = closest(name.toLowerCase(), names);
    refuse(`There is no setting '${name}'. ${meant ? `Did you mean '${meant}'?` : `There are: ${names.join(", ")}.`}`);
  }
  /** @type {Record<string, any>} */
  const settings = { sentences };
  for (const [name, [least, most]] of Object.entries(RANGES)) {
    const value = (settings[name] = (changes[name] === undefined ? stored[name] : changes[name]) ?? defaults[name]);
    const fits = name in INTEGERS ? Number.isInteger(value) : typeof value === "number";
    if (value !== null && !(fits && least <= value && value <= most)) {
      const kind = name in INTEGERS ? "a whole number" : "a number";
      refuse(`${name} must be ${kind} from ${least} to ${most}, not ${JSON.stringify(`${value}`)}.`);
    }
  }
  for (const name of writesRecords ? ["min_length", "no_repeat_ngram"] : []) {
    if (changes[name]) refuse(`'${name}' is for free text, and this model's outputs keep to a schema. Leave it out.`);
    settings[name] = 0;
  }
  const { beam, n_best, min_length, max_length } = settings;
  if (n_best > beam) refuse(`n_best is ${n_best} but the beam is ${beam}. Widen the beam.`);
  if (min_length > (max_length ?? Infinity)) refuse("min_length is more than max_length.");
  return settings;
}

export class Search {
  constructor(runtime, session, stop) {
    this.Tensor = runtime.Tensor;
    this.session = session;
    this.stop = stop;
  }

  /** For each item, its best outputs' `tokens`, `score`, `log_prob`, `finished` and `lead`. Items have a `limit`. */
  async run(items, settings) {
    const found = new Map();
    for (const batch of batches(items, settings)) {
      const failed = (error) => refuse(`The graph failed on these inputs: ${error.message} Try shorter ones.`);
      const outputs = await this.session.run(this.#feed(batch, settings)).catch(failed);
      batch.forEach((item, row) => found.set(item, this.#best(outputs, row, settings)));
    }
    return items.map((item) => found.get(item));
  }

  #feed(batch, settings) {
    const values = { ...settings, margin: settings.margin ?? Infinity, runners_up: 1 };
    const tensor = ({ name, type, shape }) => {
      if (name === "max_length")
        return new this.Tensor(
          "int64",
          batch.map(({ limit }) => limit),
          [batch.length],
        );
      if (name in values) return new this.Tensor(name in FLOATS ? "float32" : "int64", [values[name]], []);
      const arrays = batch.map(({ arrays }) => arrays[name] ?? arrays[name.replace(/\.mask$/, "")].map(() => 1));
      const [length, width] = [arrays.reduce((most, array) => Math.max(most, array.length), 0), shape[2] ?? 1];
      const data = new ARRAYS[type](batch.length * length * width);
      const [numbers, stride] = type === "int64" ? [new Int32Array(data.buffer), 2] : [data, 1]; // BigInt is slow
      arrays.forEach((array, row) => {
        const put = (number, index) => (numbers[(row * length * width + index) * stride] = number);
        array.forEach(shape[2] ? (inner, at) => inner.forEach((number, index) => put(number, at * width + index)) : put);
      });
      return new this.Tensor(type, data, [batch.length, length, ...shape.slice(2)]);
    };
    return Object.fromEntries(this.session.inputMetadata.map((input) => [input.name, tensor(input)]));
  }

  #best({ tokens, scores, log_probs }, row, { n_best, length_penalty }) {
    const [, count, length] = tokens.dims;
    const ranked = [...scores.data.subarray(row * count, (row + 1) * count)];
    return ranked.slice(0, n_best).flatMap((score, rank) => {
      const place = row * count + rank;
      const halves = new Int32Array(tokens.data.buffer, tokens.data.byteOffset + 8 * place * length, 2 * length);
      const ids = [];
      while (halves[2 * ids.length] >= 0) ids.push(halves[2 * ids.length]);
      if (!ids.length) return [];
      const finished = ids.at(-1) === this.stop;
      if (finished) ids.pop();
      const lead = (score - ranked[rank ? 0 : 1]) * (ids.length + 1) ** length_penalty;
      return [{ tokens: ids, score, log_prob: log_probs.data[place], finished, lead }];
    });
  }
}

/** From the longest input down. A batch also ends where its padding would pass a third. */
function* batches(items, { batch_size, beam }) {
  const sorted = items.toSorted((a, b) => b.ids.length - a.ids.length);
  for (let start = 0; start < sorted.length; ) {
    const longest = sorted[start].ids.length;
    const rows = Math.max(Math.min(batch_size, Math.floor(BATCH_POSITIONS / beam / Math.max(longest, 1))), 1);
    const batch = sorted.slice(start, start + rows).filter(({ ids }) => 3 * ids.length >= 2 * longest);
    start += batch.length;
    yield batch;
  }
}
