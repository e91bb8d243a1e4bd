// The featurizer of tables, as in featurizer.py.

import { compare, readCells } from "./cells.js";
import { cached, closest, grouped, refuse, strip } from "./strings.js";

const [MAX_POSITIONS, PLACES, MISSPELT] = [10_000, 8, 0.75];
const NUMBER = new RegExp(
  String.raw`((?<!\w)[\-−][$€£]?)?(?<![\d.])
    (?:([1-9]\d{0,2}(?:\.\d{3})+(?:\.\d{3}|,\d+)(?!\d))
      |([1-9]\d{0,2}(?:,\d{3}(?!\d))+(?:\.\d+)?)
      |(\d+(?:[.,]\d+)?|(?<!\w)\.\d+))
    ([eE][\-+]?\d\d?(?!\w))?`
    .replace(/\s/g, "")
    .replaceAll("\\d", "\\p{Nd}")
    .replaceAll("\\w", "[\\p{L}\\p{N}_]"),
  "gu",
);
const clamp = (number, limit) => Math.min(Math.max(number, -limit), limit);
const digitsOf = (field) => field.replace(/\P{Nd}/gu, "");

export default class Table {
  #ignored = new Set();

  constructor({ text, fields, scales }) {
    /** A value's token `ids`, the text of each, and its `number`. */
    this.read = cached((value) => {
      const texts = text.texts(value).slice(0, -1);
      if (texts.length) texts.push(`${texts.pop()} `);
      return { ids: text.featurize(value).tokens.slice(0, -1), texts, number: numberIn(value) };
    });
    this.ids = new Map(fields.map((field, index) => [field, index + 1]));
    this.scales = new Map(scales);
  }

  featurize(value) {
    const [cells, entities] = [this.#cells(value), new Map()];
    if (cells.reduce((sum, { ids }) => sum + ids.length, 0) > MAX_POSITIONS) {
      refuse(`the table has more than the limit of ${grouped(MAX_POSITIONS)} tokens. Give a part of it.`);
    }
    const magnitudesOf = this.#magnitudes(cells);
    const [tokens, fields, owners, places, magnitudes] = [[], [], [], [], []];
    for (const cell of cells) {
      const [entity, features] = [JSON.stringify(cell.entity), magnitudesOf(cell)];
      if (!entities.has(entity)) entities.set(entity, entities.size + 1);
      cell.ids.forEach((id, index) => {
        tokens.push(id);
        fields.push(this.ids.get(cell.field));
        owners.push(entities.get(entity));
        places.push([index, cell.ids.length - 1 - index, cell.row].map((place) => Math.min(place, PLACES - 1)));
        magnitudes.push(features);
      });
    }
    return {
      tokens: [...tokens, 0],
      fields: [...fields, 0],
      entities: [...owners, 0],
      places: [...places, [0, 0, 0]],
      magnitudes: [...magnitudes, [0, 0, 0, 0, 0]],
    };
  }

  texts(value) {
    return [...this.#cells(value).flatMap(({ texts }) => texts), ""];
  }

  /** The text of each cell, across which no span of a record runs. The values of one list count as one cell. */
  cellTexts(value) {
    const place = (cell) => cell && `${cell.entity.join(" ")}\n${cell.name}`;
    const texts = [];
    this.#cells(value).forEach((cell, index, cells) => {
      texts.push((place(cell) === place(cells[index - 1]) ? texts.pop() : "") + cell.texts.join(""));
    });
    return texts.map(strip).filter(Boolean);
  }

  fields(value) {
    return [...new Set(readCells(value).map(({ field }) => field))];
  }

  /** The cells of known fields, read. A field that looks like a misspelling is refused, and any other is ignored. */
  #cells(table) {
    const [cells, names] = [readCells(table), [...this.ids.keys()]];
    const known = cells.filter(({ field }) => this.ids.has(field));
    if (cells.length && !known.length) {
      const remedy = `The fields are: ${names.slice(0, 40).join(", ")}. Give an object, JSON, or field[value] pairs.`;
      refuse(`the model knows none of this table's fields, such as '${cells[0].field}'. ${remedy}`);
    }
    const present = new Set(cells.map(({ field }) => field));
    for (const field of [...present].filter((field) => !this.ids.has(field)).sort(compare)) {
      const absent = names.filter((name) => !present.has(name) && digitsOf(name) === digitsOf(field));
      const [shown, meant] = [field.slice(0, 80), closest(field, absent, MISSPELT)];
      if (meant) refuse(`the model knows no field '${shown}'. Did you mean '${meant}'? Rename it, or leave it out.`);
      if (!this.#ignored.has(shown)) console.warn(`The field '${shown}' is ignored: no training row had it.`);
      this.#ignored.add(shown);
    }
    return known.map((cell) => Object.assign(cell, this.read(cell.value)));
  }

  /** From a cell with a number: 1, its signed logarithm, its z-score, and its ranks in its field and in the table. */
  #magnitudes(cells) {
    const numeric = cells.filter(({ number }) => number !== null).sort((a, b) => a.number - b.number);
    const [inTable, inField] = [numeric.map(({ number }) => number), new Map(numeric.map(({ name }) => [name, []]))];
    for (const { name, number } of numeric) inField.get(name).push(number);
    return ({ name, number }) => {
      if (number === null) return [0, 0, 0, 0, 0];
      const [mean, deviation] = this.scales.get(name) ?? [number, 1];
      const log = (Math.sign(number) * Math.log1p(Math.abs(number))) / 3;
      return [1, log, clamp((number - mean) / deviation, 5), rank(number, inField.get(name)), rank(number, inTable)];
    };
  }
}

/** From −1 for the smallest to 1 for the largest. */
function rank(number, ordered) {
  const [smaller, larger] = [ordered.indexOf(number), ordered.length - 1 - ordered.lastIndexOf(number)];
  return (smaller - larger) / Math.max(ordered.length - 1, 1);
}

/** The text's only number, or null. 1,234 and 1.234.567 and 1.234,5 have thousands separators. */
function numberIn(text) {
  const found = [...text.matchAll(NUMBER)];
  if (found.length !== 1) return null;
  const [, minus, dotted = "", commas = "", plain = "", power = ""] = found[0];
  const digits = (dotted.replaceAll(".", "") + commas.replaceAll(",", "") + plain).replace(",", ".") + power;
  return clamp(Number(digits.replace(/\p{Nd}/gu, digitValue)) * (minus ? -1 : 1), 1e30);
}

/** Unicode keeps each script's digits in a run from 0 to 9. */
function digitValue(digit) {
  let before = 0;
  while (/\p{Nd}/u.test(String.fromCodePoint(digit.codePointAt(0) - before - 1))) before++;
  return before % 10;
}
