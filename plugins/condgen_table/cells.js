// Parses any form of table into cells, as in cells.py and triples.py.

import { fieldName, isObject, lstrip, pattern, refuse, space, str, strip, words } from "./strings.js";

export const TRIPLE = ["subject", "predicate", "object"];
const MAX_DEPTH = 32;
const ATTRIBUTE = pattern("gy")`${space}*((?!${space})[^[\],;][^[\],;]{0,99})\[([^[\]]*)\](?:${space}|[,;])*`;

/** Python's order: arrays item by item, numbers before strings, and strings by their code points. */
export function compare(a, b) {
  if (a === b) return 0;
  if (typeof a !== typeof b) return typeof a === "string" ? 1 : -1;
  if (typeof a === "number") return a - b;
  if (typeof a === "string" && !/[\ud800-\udfff]/.test(a + b)) return a < b ? -1 : 1;
  const [first, second] = [a, b].map((x) => (Array.isArray(x) ? x : Array.from(x, (letter) => letter.codePointAt(0))));
  for (let index = 0; index < Math.min(first.length, second.length); index++) {
    const order = compare(first[index], second[index]);
    if (order) return order;
  }
  return first.length - second.length;
}

/** The cells of an object, an array, JSON or field[value] pairs: each an `entity`, `field`, `name`, `row`, `value`. */
export function readCells(table) {
  const isJson = typeof table === "string" && /^[{[]/.test(lstrip(table));
  const inOrder = (a, b) => compare(a.entity, b.entity) || compare(a.field, b.field) || a.row - b.row;
  return walk(isJson ? parse(table) : table, []).sort((a, b) => inOrder(a, b) || compare(a.value, b.value));
}

/** Numbers keep the digits that they were typed with. */
function parse(json) {
  try {
    JSON.parse(json);
  } catch (error) {
    refuse(`the table begins like JSON but is not valid JSON (${error}). Mend it.`);
  }
  return JSON.parse(json.replace(/"(?:[^"\\]|\\.)*"|(-?\d[\d.eE+-]*)/g, (all, number) => (number ? `"${all}"` : all)));
}

function walk(given, path) {
  if (path.length > MAX_DEPTH) refuse(`the table is nested more than ${MAX_DEPTH} deep. Flatten it.`);
  const value = asRows(given) ?? asTriples(given) ?? given;
  if (Array.isArray(value)) return value.flatMap((item, row) => walk(item, [...path, row]));
  if (isObject(value)) return Object.entries(value).flatMap(([key, item]) => walk(item, [...path, fieldName(key)]));
  const pairs = typeof value === "string" ? [...value.matchAll(ATTRIBUTE)] : [];
  const isPairs = pairs.length > Math.min(path.length, 1) && pairs.map(([all]) => all).join("") === value;
  if (!isPairs) return cell(value, path); // "Paris[1]" in a cell is text
  return pairs.flatMap(([, name, text]) => cell(text, [...path.slice(0, -1), fieldName(name)]));
}

function cell(given, path) {
  if (given == null || Number.isNaN(given)) return [];
  const value = typeof given === "boolean" ? String(given) : words(str(given).normalize()).join(" ");
  const field = path.filter((key) => typeof key === "string").join(".") || "value";
  const [entity, row] = typeof path.at(-1) === "number" ? [path.slice(0, -2), path.at(-1)] : [path.slice(0, -1), 0];
  return value ? [{ entity, field, name: field.split(".").at(-1), row, value }] : [];
}

/** The records of a table that is stored by column, as {column: {row number: value}}. */
function asRows(table) {
  const isColumn = (column) => isObject(column) && /^\d+(,\d+)*$/.test(Object.keys(column).join());
  if (!isObject(table) || !Object.keys(table).length || !Object.values(table).every(isColumn)) return null;
  const rows = new Map();
  for (const [name, column] of Object.entries(table)) {
    for (const row in column) rows.set(Number(row), { ...rows.get(Number(row)), [name]: column[row] });
  }
  const numbers = [...rows.keys()].sort(compare);
  return numbers.at(-1) <= rows.size ? numbers.map((row) => rows.get(row)) : null; // years are names of fields
}

/** An array of triples, in the order of a depth-first walk from the graph's roots. */
function asTriples(list) {
  if (!Array.isArray(list) || !list.length || !list.every(isObject)) return null;
  const rows = list.map((row) => new Map(Object.keys(row).map((key) => [strip(key).toLowerCase(), row[key]])));
  const isTriple = (row) => row.size === 3 && TRIPLE.every((key) => typeof (row.get(key) ?? null) !== "object");
  if (!rows.every(isTriple)) return null;
  const triples = rows.map((row) => TRIPLE.map((key) => strip(str(row.get(key))))).sort(compare);
  const edges = new Map(triples.map(([subject]) => [subject, []]));
  for (const triple of triples) edges.get(triple[0]).push(triple);
  const take = (subject) => edges.get(subject)?.splice(0).reverse() ?? [];
  const objects = new Set(triples.map((triple) => triple[2]));
  const ordered = [];
  for (const root of [...edges.keys()].sort((a, b) => Number(objects.has(a)) - Number(objects.has(b)))) {
    for (const stack = take(root); stack.length; ) {
      const [subject, predicate, object] = stack.pop();
      ordered.push({ subject, predicate, object });
      stack.push(...take(object));
    }
  }
  return ordered;
}
