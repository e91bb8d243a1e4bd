// A condgen model in Node or a browser: strings in, strings out. index.d.ts describes what it offers.

import { Codec } from "./codec.js";
import { Judge } from "./confidence.js";
import { damaged, importRuntime, importTokenizers, readFiles } from "./files.js";
import { classes, files } from "./model.js";
import { Search, checkSettings } from "./search.js";
import { CondgenError, MAX_CHARACTERS, length, refuse } from "./strings.js";

export { CondgenError };

const SESSION = {
  intraOpNumThreads: 1, // a search's operations are too small to share between cores
  logSeverityLevel: /** @type {const} */ (4),
  extra: { optimization: { disable_specified_optimizers: "MatMulScaleFusion" } }, // it slows attention
};

/** @returns {import("./index.d.ts").Generation} */
function generation(values) {
  const empty = { text: "", record: null, confidence: null, accepted: null, finished: true };
  return { ...empty, tokens: [], log_prob: 0, score: 0, n_best: [], pieces: [], ...values };
}

/** @type {typeof import("./index.d.ts").load} */
export async function load({ onProgress } = {}) {
  const [contents, runtime, tokenizers] = await Promise.all([
    readFiles(files, onProgress),
    importRuntime(),
    importTokenizers(),
  ]);
  function build({ module, settings, parts, files }) {
    const values = { ...settings };
    for (const key in parts) values[key] = build(parts[key]);
    for (const key in files) values[key] = contents[files[key]];
    return new classes[module](values, tokenizers);
  }
  const { "web.json": description, "exported.json": manifest, "calibration.json": calibrations } = contents;
  if (manifest?.files?.["model.onnx"] !== files["model.onnx"].sha256) damaged("exported.json", "it is another model's");
  if (calibrations?.format !== 1) damaged("calibration.json", "it holds no calibrations");
  const sources = description.sources.map((source) => ({ ...source, featurizer: build(source.featurizer) }));
  const codec = new Codec(sources, build(description.target), manifest);
  const splitter = description.splitter && build(description.splitter);
  await splitter?.start();
  const session = await runtime.InferenceSession.create(contents["model.onnx"], SESSION).catch((error) =>
    refuse(`ONNX Runtime cannot start (${error.message}). Run 'npm install', and serve all of node_modules.`),
  );
  const [judge] = Object.values(calibrations.tasks).map((calibration) => new Judge(calibration));
  return new Model(codec, new Search(runtime, session, codec.tokenizer.stop), splitter, judge, description.defaults);
}

class Model {
  #codec;
  #search;
  #splitter;
  #judge;
  #defaults;

  constructor(codec, search, splitter, judge, defaults) {
    this.#codec = codec;
    this.#search = search;
    this.#splitter = splitter;
    this.#judge = judge;
    this.#defaults = defaults;
    this.fields = codec.sources.flatMap(({ name, form }) => (name ? [name] : form));
    this.settings = this.#settings({});
  }

  async generate(inputs, given = {}) {
    if (!Array.isArray(inputs)) refuse("Expected an array of inputs, not a single one. Put it in brackets.");
    const [codec, settings] = [this.#codec, this.#settings(given)];
    const isWhole = settings.sentences === false && codec.facts.piecewise;
    const judge =
      !isWhole && this.#judge?.holdsFor(files["model.onnx"].sha256, settings, this.#defaults) && this.#judge;
    const groups = Array.from(inputs, (input, index) => at(`input ${index + 1}`, () => this.#items(input, settings)));
    const found = (await this.#search.run(groups.flat(), settings)).values();
    return groups.map((items) => {
      if (!items.length) return generation(judge && { confidence: 0, accepted: false });
      const pieces = items.map((item) => this.#outputs(item, found.next().value, judge));
      const sources = items.map(({ piece }) => piece);
      const best = items.length > 1 ? this.#splitter.joinBest(pieces, sources, settings.n_best) : pieces[0];
      return settings.n_best > 1 ? { ...best[0], n_best: best } : best[0];
    });
  }

  featurize(input) {
    return this.#codec.isBlank(input) ? {} : this.#codec.encode(input).arrays;
  }

  release() {
    return this.#search.session.release();
  }

  #settings(given) {
    const { manifest, tokenizer } = this.#codec;
    return checkSettings(given, manifest.config.search, this.#defaults, Boolean(tokenizer.spans));
  }

  /** What to search for: nothing for a blank input, and each sentence of a paragraph for a model that translates. */
  #items(input, settings) {
    const codec = this.#codec;
    if (codec.isBlank(input)) return [];
    const splits = this.#splitter && settings.sentences !== false && typeof input === "string";
    const sentences = splits && length(input) <= MAX_CHARACTERS ? this.#splitter.split(input) : [];
    const size = codec.facts.sentences;
    const pieces = sentences.flatMap((_, index) => (index % size ? [] : sentences.slice(index, index + size).join("")));
    return (pieces.length > 1 ? pieces : [input]).map((piece) => {
      const item = codec.encode(piece);
      return { ...item, piece, limit: codec.limit(item.ids.length, settings) };
    });
  }

  #outputs(item, found, judge) {
    const codec = this.#codec;
    const outputs = found.map(({ lead, ...values }, rank) => {
      const text = codec.decode(item, values.tokens);
      const output = generation({ ...values, text, record: codec.tokenizer.spans ? JSON.parse(text) : null });
      return judge && !rank ? { ...output, ...judge.verdict(output, lead, item.ids) } : output;
    });
    const impossible = { log_prob: -Infinity, score: -Infinity, finished: false };
    if (!outputs.length) return [generation({ ...impossible, ...(judge && { confidence: 0, accepted: false }) })];
    // A beam may find one record with its fields in several orders.
    return outputs.filter(({ text, record }, rank) => !record || outputs.findIndex((o) => o.text === text) === rank);
  }
}

/** Puts `place` in front of any CondgenError that `action` throws. */
function at(place, action) {
  try {
    return action();
  } catch (error) {
    throw error instanceof CondgenError ? new CondgenError(`${place}: ${error.message}`) : error;
  }
}
