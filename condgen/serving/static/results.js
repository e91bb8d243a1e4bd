// Shows an input with its output: texts or a record's fields, the confidence, and any warnings.

import { element, figureOf } from "./dom.js";
import { parseJson } from "./parsing.js";

// Matches at a position that is inside a word or a number. A script without case may join words, so it has none.
const INSIDE_WORD = /(?<=\p{Cased})\p{Cased}|(?<=\d)[.,]?\d|(?<=\d[.,])\d/uy;

const line = (className, ...children) => element("p", { className, dir: "auto" }, ...children);

/** The item of the list of results for an output of `POST /generate`. */
export function resultOf(input, output) {
  const outputs = output.n_best.length ? output.n_best : [output];
  const warnings = output.warnings.map((warning) => line("warning", warning));
  const json = element("details", {}, element("summary", {}, "JSON"), ...outputs.map(({ text }) => line("json", text)));
  const parts = [...outputs.map(outputView), ...verdictOf(output), ...warnings, ...(output.record ? [json] : [])];
  return item(inputView(input, recordFields(output)), parts);
}

/** The item for an input that got no output. */
export const failureOf = (input, message) => item(inputView(input, []), [line("refused", message)]);

const item = (input, parts) =>
  element("li", { className: "result" }, input, element("div", { className: "output" }, ...parts));

function outputView(output) {
  if (!output.record) return line(output.finished ? "text" : "text cut", output.text);
  const entries = recordFields(output).flatMap(({ path, value }) => [
    element("dt", {}, path),
    element("dd", {}, element("bdi", {}, shown(value))),
  ]);
  return entries.length
    ? element("dl", { className: "record" }, ...entries)
    : line("hint", "(a record with no fields)");
}

function verdictOf({ confidence, accepted, answered_by: answerer }) {
  if (confidence === null) return [];
  const percent = `${Math.floor(100 * confidence)}%`; // rounded down, since 100% would claim certainty
  const verdict =
    answerer === "fallback"
      ? `Answered by the fallback. The model's own output was not accepted, at a confidence of ${percent}.`
      : `Answered by the model, with a confidence of ${percent}: ${accepted ? "accepted" : "not accepted"}.`;
  return [line(accepted ? "verdict" : "verdict unsure", verdict)];
}

/** From the text, in which numbers stand as the model wrote them. */
const recordFields = ({ record, text }) => (record ? fieldsOf(parseJson(text) ?? record) : []);

/** The values in a nested object, each with its path, such as stops[0].city. */
function fieldsOf(value, path = "") {
  if (typeof value !== "object" || value === null || (path && !Object.keys(value).length)) return [{ path, value }];
  const pathTo = (key) => (Array.isArray(value) ? `${path}[${key}]` : path ? `${path}.${key}` : key);
  return Object.entries(value).flatMap(([key, inner]) => fieldsOf(inner, pathTo(key)));
}

const shown = (value) => (typeof value === "string" && value ? value : JSON.stringify(value));

/** The input's files and texts, in which the values of a record's `fields` are marked. */
function inputView(input, fields) {
  const unplaced = new Set(fields.filter(({ value }) => typeof value === "string" && value.trim()));
  const views = Object.entries(input).map(([name, source]) => {
    if (source instanceof File) return figureOf(source);
    const cells = fieldsOf(source, name).flatMap(({ path, value }, index) => [
      index ? " · " : "",
      element("span", { className: "label" }, path && `${path}: `),
      ...withMarks(String(value).normalize(), unplaced),
    ]);
    return line("", ...cells);
  });
  return element("div", { className: "input" }, ...views);
}

/** The text in pieces, with a mark around the value of each field that it holds. Those leave the set `unplaced`. */
function withMarks(text, unplaced) {
  const spans = [];
  for (const field of [...unplaced].sort((a, b) => b.value.length - a.value.length)) {
    const span = findSpan(text, field.value, spans);
    if (span) {
      spans.push({ ...span, path: field.path });
      unplaced.delete(field);
    }
  }
  spans.sort((a, b) => a.start - b.start);
  const pieces = spans.flatMap(({ start, end, path }, index) => {
    const mark = element("mark", {}, text.slice(start, end));
    mark.dataset.field = path;
    return [text.slice(spans[index - 1]?.end ?? 0, start), mark];
  });
  return [...pieces, text.slice(spans.at(-1)?.end ?? 0)];
}

/** The first place of a value that cuts no word, and overlaps none of the `taken` spans. */
function findSpan(text, value, taken) {
  const cutsWord = (position) => {
    INSIDE_WORD.lastIndex = position;
    return INSIDE_WORD.test(text);
  };
  for (let start = text.indexOf(value); start >= 0; start = text.indexOf(value, start + 1)) {
    const end = start + value.length;
    const isFree = taken.every((span) => span.end <= start || end <= span.start);
    if (isFree && !cutsWord(start) && !cutsWord(end)) return { start, end };
  }
  return null;
}
