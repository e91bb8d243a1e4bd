// Where a text's sentences end, and what stands between their outputs, as in data/language.py.

import { IN_NODE, importFile, inPackages, notInstalled, read } from "./files.js";
import { MAX_CHARACTERS, blank, length, pattern, rstrip, strip, word } from "./strings.js";

const WASM = "sentencex-wasm/sentencex_wasm_bg.wasm";
const ORDINAL = pattern()`(?<!${word})\p{Nd}\p{Nd}?\. \n?$`;
const ABBREVIATION = pattern()`(?:(?<!${word})(?:[b-df-hj-np-tv-xz]{2,4}|etc|ca|usw|inkl|evtl)|\.\p{Ll})\. \n?$`;
const OPENER = pattern("i")`^(?:he|she|it|they|we|you|i|the|this|that|there|then|but|and|my|his|her)(?!${word})`;
const QUOTED = pattern()`^(${blank}*)["“„«]([^"“”„«»]*)["”“»]((?:(?!${word})[^])*)$`;
const LINE_START = pattern()`(?=[^${blank}\p{Ll}])(?<=[^${blank}](?:(?!\n)${blank}){0,80}\n${blank}{0,80})`;
const ENDS_UNSPACED = /(?:[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}]\p{P}*|[。！？」])\n?$/u;

export default class Sentences {
  /** `size` is the number of sentences in a piece. */
  constructor({ size }) {
    this.size = size;
  }

  async start() {
    let address = IN_NODE && (() => new URL(import.meta.resolve(WASM))); // a bundler finds the file by itself
    const segmenter = await import("sentencex-wasm").catch((cause) => {
      address = () => inPackages(WASM);
      return importFile("sentencex-wasm/sentencex_wasm.js", cause);
    });
    await segmenter.default({ module_or_path: address ? read(address()) : undefined }).catch(notInstalled(WASM));
    this.segment = segmenter.segment;
  }

  /** The input in pieces like the training sources. One that is too long stays whole, to be refused. */
  pieces(input) {
    const sentences = typeof input === "string" && length(input) <= MAX_CHARACTERS ? this.#split(input) : [];
    const pieces = sentences.flatMap((_, at) => (at % this.size ? [] : sentences.slice(at, at + this.size).join("")));
    return pieces.length > 1 ? pieces : [input];
  }

  /** Each sentence with the white space after it. */
  #split(text) {
    // The segmenter finds a sentence by its capital, and none inside quotes. It is given a text of the same length.
    const isLower = !/[\p{Uppercase}\p{Lt}]/u.test(text);
    const cased = isLower ? text.replace(/(?<=[.!?] )\p{Ll}/gu, (letter) => [...letter.toUpperCase()][0]) : text;
    const sentences = [];
    let end = 0;
    for (const { length } of this.segment("en", cased.replace(QUOTED, "$1 $2 $3"))) {
      const [last, part] = [sentences.at(-1), text.slice(end, (end += length))];
      const isAbbreviated = last && !OPENER.test(part) && [ORDINAL, ABBREVIATION].some((p) => p.test(last.slice(-12)));
      const goesOn = last !== undefined && (!strip(part) || !strip(last) || isAbbreviated);
      sentences.push(goesOn ? sentences.pop() + part : part);
    }
    const lines = sentences.flatMap((sentence) => sentence.split(LINE_START));
    return lines.length && strip(lines.join("")) === strip(text) ? lines : [text];
  }

  /** One output from those for an input's pieces, whose texts are `sources`. */
  #join(outputs, sources) {
    const texts = outputs.map(({ text }, index) => {
      const breaks = sources[index].slice(rstrip(sources[index]).length).replace(/[^\n]/g, "");
      return text + (breaks || (text && !ENDS_UNSPACED.test(text.slice(-10)) ? " " : ""));
    });
    const sum = (key) => outputs.reduce((total, output) => total + output[key], 0);
    const isJudged = outputs.every(({ confidence }) => confidence !== null);
    return {
      ...outputs[0],
      text: rstrip(texts.join("")),
      tokens: outputs.flatMap(({ tokens }) => tokens),
      log_prob: sum("log_prob"),
      score: sum("score") / outputs.length,
      finished: outputs.every(({ finished }) => finished),
      confidence: isJudged ? Math.min(...outputs.map(({ confidence }) => confidence)) : null,
      accepted: isJudged ? outputs.every(({ accepted }) => accepted) : null,
      pieces: outputs,
    };
  }

  /** The `count` joined outputs with the highest sums of scores, from the best outputs for each piece. */
  joinBest(found, sources, count) {
    let best = [{ total: 0, outputs: [] }];
    for (const candidates of found) {
      const extended = best.flatMap(({ total, outputs }) =>
        candidates.map((output) => ({ total: total + output.score, outputs: outputs.concat(output) })),
      );
      best = extended.sort((a, b) => b.total - a.total).slice(0, count);
    }
    return best.map(({ outputs }) => this.#join(outputs, sources));
  }
}
