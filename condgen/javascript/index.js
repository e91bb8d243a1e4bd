// A condgen model in Node or a browser: strings in, strings out. index.d.ts describes what it offers.

import { Codec } from "./codec.js";
import { Judge, REJECTED } from "./confidence.js";
import { damaged, importRuntime, importTokenizers, readFiles } from "./files.js";
import { classes, files } from "./model.js";
import { Search } from "./search.js";
import { checkSettings } from "./settings.js";
import { CondgenError, refuse } from "./strings.js";

export { CondgenError };

const IMPOSSIBLE = { log_prob: -Infinity, score: -Infinity, finished: false };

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
  if (calibrations?.format !== 1 || !calibrations.tasks) damaged("calibration.json", "it holds no calibrations");
  const sources = description.sources.map((source) => ({ ...source, featurizer: build(source.featurizer) }));
  const codec = new Codec(sources, build(description.target), manifest);
  const splitter = description.splitter && build(description.splitter);
  const search = new Search(runtime, codec.tokenizer.stop);
  await Promise.all([search.start(contents["model.onnx"]), splitter?.start()]);
  const [judge] = Object.values(calibrations.tasks).map((calibration) => new Judge(calibration));
  return modelOf(codec, search, splitter, judge, description.settings);
}

/** @returns {import("./index.d.ts").Model} */
function modelOf(codec, search, splitter, judge, schemas) {
  const writesRecords = Boolean(codec.tokenizer.spans);
  const settingsOf = (given) => checkSettings(given, codec.manifest.config.search, schemas, writesRecords);

  async function generate(inputs, given = {}) {
    if (!Array.isArray(inputs)) refuse("Expected an array of inputs, not a single one. Put it in brackets.");
    const settings = settingsOf(given);
    const isWhole = settings.sentences === false && codec.facts.piecewise;
    const isJudged = !isWhole && judge?.holdsFor(files["model.onnx"].sha256, settings, schemas);
    const groups = Array.from(inputs, (input, index) => at(`input ${index + 1}`, () => itemsOf(input, settings)));
    const found = (await search.run(groups.flat(), settings)).values();
    return groups.map((items) => {
      if (!items.length) return generation(isJudged && REJECTED);
      const pieces = items.map((item) => outputsOf(item, found.next().value, isJudged));
      const sources = items.map(({ piece }) => piece);
      const best = items.length > 1 ? splitter.joinBest(pieces, sources, settings.n_best) : pieces[0];
      return settings.n_best > 1 ? { ...best[0], n_best: best } : best[0];
    });
  }

  /** What to search for: nothing for a blank input, and each sentence of a paragraph for a model that translates. */
  function itemsOf(input, settings) {
    if (codec.isBlank(input)) return [];
    return (splitter && settings.sentences !== false ? splitter.pieces(input) : [input]).map((piece) => {
      const item = codec.encode(piece);
      return { ...item, piece, limit: codec.limit(item.ids.length, settings) };
    });
  }

  function outputsOf(item, found, isJudged) {
    if (!found.length) return [generation({ ...IMPOSSIBLE, ...(isJudged && REJECTED) })];
    const outputs = found.map(({ lead, ...values }, rank) => {
      const text = codec.decode(item, values.tokens);
      const output = generation({ ...values, text, record: writesRecords ? JSON.parse(text) : null });
      return isJudged && !rank ? { ...output, ...judge.verdict(output, lead, item.ids) } : output;
    });
    // A beam may find one record with its fields in several orders.
    return outputs.filter(({ text, record }, rank) => !record || outputs.findIndex((o) => o.text === text) === rank);
  }

  return {
    fields: codec.sources.flatMap(({ name, form }) => (name ? [name] : form)),
    settings: settingsOf({}),
    generate,
    featurize: (input) => (codec.isBlank(input) ? {} : codec.encode(input).arrays),
    release: () => search.release(),
  };
}

/** Puts `place` in front of any CondgenError that `action` throws. */
function at(place, action) {
  try {
    return action();
  } catch (error) {
    throw error instanceof CondgenError ? new CondgenError(`${place}: ${error.message}`) : error;
  }
}
