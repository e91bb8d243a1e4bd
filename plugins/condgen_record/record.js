// Reads a record back from its tokens, as in tokenizer.py and words.py.

import { SEAM, blank, cached, casefold, floatText, pattern, strip, unspaced } from "./strings.js";

const CHARACTER = pattern("g")`[^${blank}]\p{M}*`;
const WORD = pattern("g")`\p{Nd}+(?:[.,]\p{Nd}+)*|(?:(?!${unspaced})[\p{L}\p{M}])+|${CHARACTER.source}`;
const ONE_WORD = pattern()`^(?:${WORD.source})$`;
const foldedLetter = cached(casefold);

export default class Record {
  /** `marks` are the tokens of the structure, from the id `first_mark` on. They name `members` by number. */
  constructor({ inner, root, members, marks, first_mark, by_character }) {
    this.inner = inner;
    this.encodeWord = cached((word) => inner.encode(word));
    this.schema = { root, members, marks, first_mark };
    this.word = by_character ? CHARACTER : WORD;
    this.stop = inner.stop;
    this.unknown = inner.unknown;
  }

  /** The tokens of an input, as a span would have them. Each has the `start` and the `end` of its word. */
  locate(text) {
    const tokens = [];
    for (const { 0: word, index: start } of text.normalize().matchAll(this.word)) {
      this.encodeWord(word).forEach((id, index) => tokens.push({ id, start, end: start + word.length, opens: !index }));
    }
    return tokens;
  }

  /** The graph's inputs that say what a span may be taken from. */
  spans(source) {
    const parts = source.split(SEAM).map((part) => this.locate(part));
    return {
      "spans.tokens": parts.flatMap((tokens) => [...tokens.map(({ id }) => id), 0]),
      "spans.boundaries": parts.flatMap((tokens) => [...tokens.map(({ opens }) => Number(opens)), 2]),
    };
  }

  /** The record as JSON. `source` is the input's text as it was read, and `given` as it came. */
  decodeRecord(ids, source, given) {
    const { root, marks, first_mark } = this.schema;
    const scopes = [{ mark: root, children: [] }];
    for (const id of ids) {
      const [mark, { children }] = [marks[id - first_mark], scopes[scopes.length - 1]];
      if (!mark) children.at(-1)?.tokens.push(id);
      else if (mark.kind !== "close") children.push({ mark, children: [], tokens: [] });
      else if (scopes.length > 1) scopes.pop();
      if (mark?.kind === "object" || mark?.kind === "array") scopes.push(children.at(-1));
    }
    const located = this.locate(source);
    return this.#json(scopes[0], ({ mark, tokens }) => {
      const span = mark.span ? findSpan(tokens, located, source.normalize()) : null;
      return span ? respelt(span, given) : this.inner.decode(tokens);
    });
  }

  /** If the output was cut off, what the schema still requires gets its plainest value. */
  #json(node, textOf) {
    const { kind, label, members = [] } = node.mark;
    if (kind === "labels") return label;
    if (kind === "string") return JSON.stringify(textOf(node));
    if (kind !== "object" && kind !== "array") return numberJson(textOf(node));
    const parts = members.flatMap((number) => {
      const { name, least, unique, fillers } = this.schema.members[number];
      const values = node.children
        .filter(({ mark }) => mark.member === number)
        .map((child) => this.#json(child, textOf));
      while (values.length < least) values.push(fillers.find((filler) => !unique || !values.includes(filler)));
      return kind === "array" ? values : values.slice(0, 1).map((value) => `${name}: ${value}`);
    });
    return kind === "array" ? `[${parts.join(", ")}]` : `{${parts.join(", ")}}`;
  }
}

function numberJson(text) {
  const [number, fraction, exponent] = /^-?\d+(\.\d+)?(e[+-]?\d+)?/.exec(strip(text)) ?? ["0"];
  if (!fraction && !exponent) return String(BigInt(number));
  return floatText(Math.min(Math.max(Number(number), -Number.MAX_VALUE), Number.MAX_VALUE));
}

/** The input's own text for a run of its tokens: if possible within one source, and of whole words. */
function findSpan(ids, located, text) {
  const found = located.flatMap(({ start, opens }, first) => {
    if (!opens || !ids.length || !ids.every((id, index) => located[first + index]?.id === id)) return [];
    const span = text.slice(start, located[first + ids.length - 1].end);
    return [{ span, faults: 2 * Number(span.includes(SEAM)) + Number(located[first + ids.length]?.opens === false) }];
  });
  return found.sort((a, b) => a.faults - b.faults)[0]?.span;
}

/** The span as the caller wrote it, whose letter case may have been changed for the model. */
function respelt(span, given) {
  const [letters, origins] = [[...given], []];
  const folded = letters.map(foldedLetter);
  folded.forEach((letter, index) => origins.push(...Array(letter.length).fill(index)));
  const cutsWord = (at) => at > 0 && at < letters.length && ONE_WORD.test(letters[at - 1] + letters[at]);
  const [text, wanted, found] = [folded.join(""), casefold(span), []];
  for (let at = text.indexOf(wanted); at >= 0; at = text.indexOf(wanted, at + wanted.length)) {
    const [start, end] = [origins[at], origins[at + wanted.length - 1] + 1];
    const written = letters.slice(start, end).join("");
    found.push({ written, faults: 2 * Number(cutsWord(start) || cutsWord(end)) + Number(written !== span) });
  }
  return found.sort((a, b) => a.faults - b.faults)[0]?.written ?? span;
}
