// Strings as Python treats them, where JavaScript's own methods and character classes differ.

export const MAX_CHARACTERS = 50_000;
export const SEAM = "\u2029"; // parts the sources or cells in the text of a record's input
const UNSPACED = `Han Hiragana Katakana Thai Lao Khmer Myanmar Tibetan Yi Javanese Balinese
  Tai_Le New_Tai_Lue Tai_Tham Tai_Viet Ahom`;

/** Character classes. `space` is that of `str.split` and `re`; `blank` and `word` are those of the package `regex`. */
export const [space, blank, word, unspaced] = [
  String.raw`[\p{White_Space}\x1c-\x1f]`,
  String.raw`\p{White_Space}`,
  String.raw`[\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}]`,
  `[${UNSPACED.replace(/\s*(\w+)/g, "\\p{sc=$1}")}]`,
];

/** A template tag for a Unicode pattern that is put together from parts. */
export function pattern(flags = "") {
  return (strings, ...parts) => new RegExp(String.raw(strings, ...parts), `u${flags}`);
}

/** Bad input: a text, a setting or a file. The message names the cause. */
export class CondgenError extends Error {
  name = "CondgenError";
}

/** @returns {never} */
export function refuse(message) {
  throw new CondgenError(message);
}

const [LEADING, TRAILING, SPACES] = [pattern()`^${space}+`, pattern()`(?<!${space})${space}+$`, pattern()`${space}+`];
export const lstrip = (text) => text.replace(LEADING, "");
export const rstrip = (text) => text.replace(TRAILING, "");
export const strip = (text) => rstrip(lstrip(text));
export const words = (text) => text.split(SPACES).filter(Boolean);
export const length = (text) => text.replace(/[\udc00-\udfff]/g, "").length;
export const grouped = (number) => number.toLocaleString("en");
export const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
export const isPlain = (value) => ["string", "number", "boolean"].includes(typeof value);
export const normalize = (text, lowercase = false) => (lowercase ? text.toLowerCase() : text).normalize();
export const fieldName = cached((name) => words(casefold(name.normalize().replaceAll("_", " "))).join(" "));

export function casefold(text) {
  return text.replace(/[A-Z]+|[^\0-\x7fı]/gu, (letters) => letters.toLowerCase().toUpperCase().toLowerCase());
}

/** `compute`, which remembers its results for short texts, up to a bound. Callers must not change those. */
export function cached(compute) {
  const known = new Map();
  return (text) => {
    const result = known.get(text) ?? compute(text);
    if (text.length < 100 && known.size < 2 ** 16) known.set(text, result);
    return result;
  };
}

export function checkLength(text) {
  if (text.length > MAX_CHARACTERS && length(text) > MAX_CHARACTERS) {
    refuse(`the text has ${grouped(length(text))} characters, over the limit of ${grouped(MAX_CHARACTERS)}. Split it.`);
  }
  return text;
}

/** Python's `repr` of a float. */
export function floatText(number) {
  const size = Math.abs(number);
  if (size && (size < 1e-4 || size >= 1e16)) return number.toExponential().replace(/(?<=e[+-])\d$/, "0$&");
  return Number.isInteger(number) ? `${Object.is(number, -0) ? "-0" : number}.0` : String(number);
}

/** Python's `str` of a plain value. A whole number is taken for an integer, as in JSON. */
export function str(value) {
  if (typeof value === "boolean") return value ? "True" : "False";
  return typeof value === "number" && !Number.isInteger(value) ? floatText(value) : String(value);
}

export function isBlank(value) {
  if (typeof value === "string") return !lstrip(value);
  return value == null || Number.isNaN(value) || (typeof value === "object" && Object.values(value).every(isBlank));
}

/** A text, a number or a list of words as text, in NFC. */
export function asText(value) {
  if (typeof value !== "string" && isBlank(value)) return "";
  const parts = Array.isArray(value) ? value : [value];
  if (!parts.every(isPlain)) refuse(`expected text, not ${JSON.stringify(value).slice(0, 60)}. Give a string.`);
  const text = parts.map(str).join(" ");
  if (/\p{Cs}/u.test(text)) refuse("the text holds half of a surrogate pair, as a cut emoji does. Remove it.");
  return strip(text).normalize();
}

/** The choice that is most like `name` by difflib's ratio, if any reaches `cutoff`. */
export function closest(name, choices, cutoff = 0.6) {
  const letters = [...name].slice(0, 80);
  const ratio = (choice) => (2 * matching([...choice].slice(0, 80), letters)) / (length(choice) + letters.length);
  return choices.filter((choice) => ratio(choice) >= cutoff).sort((a, b) => ratio(b) - ratio(a))[0];
}

/** The letters in the longest common run, and in those to its left and to its right. */
function matching(a, b) {
  let [inA, inB, size] = [0, 0, 0];
  for (let i = 0; i < a.length; i++) {
    for (let j = 0; j < b.length; j++) {
      let run = 0;
      while (i + run < a.length && a[i + run] === b[j + run]) run++;
      if (run > size) [inA, inB, size] = [i, j, run];
    }
  }
  return size && size + matching(a.slice(0, inA), b.slice(0, inB)) + matching(a.slice(inA + size), b.slice(inB + size));
}
