// Runs the graph on batches of inputs, as in inference/onnx_backend.py.

import { refuse } from "./strings.js";

const BATCH_POSITIONS = 16_000; // of the sources, times the beam
const FLOATS = ["margin", "length_penalty"];
const ARRAYS = { int64: BigInt64Array, float32: Float32Array, bool: Uint8Array };
const QUEUE = Symbol.for("condgen.queue");
const SESSION = {
  intraOpNumThreads: 1, // a search's operations are too small to share between cores
  logSeverityLevel: 4,
  extra: { optimization: { disable_specified_optimizers: "MatMulScaleFusion" } }, // it slows attention
};

/** The int64s of a typed array, each as its low half and then its high one. BigInt is slow. */
const halves = ({ buffer, byteOffset, length }) => new Int32Array(buffer, byteOffset, 2 * length);

export class Search {
  constructor(runtime, stop) {
    this.runtime = runtime;
    this.stop = stop;
  }

  async start(graph) {
    this.session = await this.runtime.InferenceSession.create(graph, SESSION).catch((error) =>
      refuse(`ONNX Runtime cannot start (${error.message}). Run 'npm install', and serve all of node_modules.`),
    );
  }

  /** For each item, its best outputs' `tokens`, `score`, `log_prob`, `finished` and `lead`. Items have a `limit`. */
  run(items, settings) {
    return this.#inTurn(() => this.#search(items, settings));
  }

  release() {
    return this.#inTurn(async () => {
      await this.session?.release();
      this.session = null;
    });
  }

  /** Calls that overlap would corrupt onnxruntime-web's stack. The queue is the runtime's, which models may share. */
  #inTurn(action) {
    const { env } = this.runtime;
    const result = Promise.resolve(env[QUEUE]).then(action);
    env[QUEUE] = result.catch(() => {}); // the caller gets the error
    return result;
  }

  async #search(items, settings) {
    if (!this.session) refuse("The model was released. Load it again.");
    const found = new Map();
    const failed = (error) => refuse(`The graph failed on these inputs: ${error.message} Try shorter ones.`);
    for (const batch of batches(items, settings)) {
      const feed = this.session.inputMetadata.map((input) => [input.name, this.#tensor(input, batch, settings)]);
      const outputs = await this.session.run(Object.fromEntries(feed)).catch(failed);
      batch.forEach((item, row) => found.set(item, this.#best(outputs, row, settings)));
    }
    return items.map((item) => found.get(item));
  }

  /** One input of the graph: a setting, or the items' arrays or masks, padded with zeros. */
  #tensor({ name, type, shape }, batch, settings) {
    const { Tensor } = this.runtime;
    const scalars = { ...settings, margin: settings.margin ?? Infinity, runners_up: 1 };
    if (name === "max_length") return new Tensor(BigInt64Array.from(batch, ({ limit }) => BigInt(limit)));
    if (name in scalars) return new Tensor(FLOATS.includes(name) ? "float32" : "int64", [scalars[name]], []);
    const rows = batch.map(({ arrays }) => arrays[name] ?? arrays[name.replace(/\.mask$/, "")].map(() => 1));
    const [length, width] = [rows.reduce((most, row) => Math.max(most, row.length), 0), shape[2] ?? 1];
    const data = new ARRAYS[type](batch.length * length * width);
    const [numbers, stride] = type === "int64" ? [halves(data), 2] : [data, 1];
    rows.forEach((row, index) => {
      const put = (number, at) => (numbers[(index * length * width + at) * stride] = number);
      row.forEach(shape[2] ? (inner, at) => inner.forEach((number, column) => put(number, at * width + column)) : put);
    });
    return new Tensor(type, data, [batch.length, length, ...shape.slice(2)]);
  }

  #best({ tokens, scores, log_probs }, row, { n_best, length_penalty }) {
    const [, count, length] = tokens.dims;
    const ranked = [...scores.data.subarray(row * count, (row + 1) * count)];
    return ranked.slice(0, n_best).flatMap((score, rank) => {
      const place = row * count + rank;
      const [ids, padded] = [[], halves(tokens.data.subarray(place * length, (place + 1) * length))];
      while (padded[2 * ids.length] >= 0) ids.push(padded[2 * ids.length]);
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
