// The inputs of the form: rows, each with an editor for each of the task's sources.

import { element, figureOf, recall, remember } from "./dom.js";
import { parseRows, splitLines } from "./parsing.js";

const MAX_PREVIEWS = 4;

// An editor has a `view`. `show` fills it with a value in the API's form, and `values` gives those that it holds.

function textEditor(name) {
  const box = element("textarea", { name, rows: 4, dir: "auto" });
  return {
    view: element("label", {}, name || "Input", box),
    show(value) {
      box.value = typeof value === "string" ? value : JSON.stringify(value);
    },
    values: (byLine) => (byLine ? splitLines(box.value) : [box.value].filter((text) => text.trim())),
  };
}

function tableEditor(name, { fields }) {
  const boxes = fields.map((field) => element("input", { type: "text", name: field, dir: "auto" }));
  const pasted = element("textarea", { rows: 4, ariaLabel: "Pasted rows" });
  const view = element(
    "fieldset",
    { name, className: "table" },
    element("legend", {}, name),
    element("div", { className: "cells" }, ...boxes.map((box) => element("label", {}, box.name, box))),
    element("details", {}, element("summary", {}, "Or paste rows, as CSV or JSON"), pasted),
  );
  return {
    view,
    show(row) {
      for (const box of boxes) box.value = String(row[box.name] ?? "").replaceAll("\n", " ");
    },
    values() {
      const cells = boxes.filter((box) => box.value.trim()).map((box) => [box.name, box.value]);
      return [...(cells.length ? [Object.fromEntries(cells)] : []), ...parseRows(pasted.value, fields)];
    },
  };
}

function fileEditor(name, { extensions }) {
  const picker = element("input", { type: "file", name, accept: extensions.join(), multiple: true });
  const previews = element("div", { className: "previews" });
  picker.onchange = () => previews.replaceChildren(...[...picker.files].slice(0, MAX_PREVIEWS).map(figureOf));
  return {
    view: element("div", {}, element("label", {}, name || "Files", picker), previews),
    show({ base64, extension }) {
      const chosen = new DataTransfer();
      chosen.items.add(new File([Uint8Array.from(atob(base64), (byte) => byte.charCodeAt())], `example${extension}`));
      picker.files = chosen.files;
      picker.onchange();
    },
    values: () => [...picker.files],
  };
}

const editorFor = (source) => (source.extensions.length ? fileEditor : source.fields.length ? tableEditor : textEditor);
const controlsIn = (view) => [...view.querySelectorAll("input, textarea")];
const textBoxesIn = (view) => controlsIn(view).filter((control) => control.type !== "file");

export const takesText = (source) => editorFor(source) === textEditor;

export class Inputs {
  static #byShape = new Map();

  /** The inputs for a task's sources. Tasks that take the same kind of input share them, and so keep what was typed. */
  static of(sources) {
    const shape = JSON.stringify(
      Object.entries(sources).map(([name, { extensions, fields }]) => [name, extensions, fields]),
    );
    if (!this.#byShape.has(shape)) this.#byShape.set(shape, new Inputs(sources, shape));
    return this.#byShape.get(shape);
  }

  view = element("div", { oninput: () => this.#save() });
  #rows = [];
  #sources;
  #shape;

  constructor(sources, shape) {
    this.#sources = sources;
    this.#shape = shape;
    for (const texts of recall(shape) ?? [[]]) {
      textBoxesIn(this.#newRow().view).forEach((box, index) => {
        box.value = texts[index] ?? "";
        if (box.value) box.closest("details")?.toggleAttribute("open", true);
      });
    }
  }

  add() {
    controlsIn(this.#newRow().view)[0].focus();
  }

  /** Shows values, given by source, in the first row that has room for them, so that nothing typed is replaced. */
  put(values) {
    const names = Object.keys(values);
    const hasRoom = ({ editors }) => names.every((name) => controlsIn(editors[name].view).every((box) => !box.value));
    const row = this.#rows.find(hasRoom) ?? this.#newRow();
    for (const name of names) row.editors[name].show(values[name]);
    this.#save();
  }

  /** The inputs, each an object with a text, a table or a File under each source's name. */
  read(byLine) {
    const sources = Object.values(this.#sources);
    const inputs = sources.length ? this.#rows.flatMap((row) => this.#readRow(row, byLine)) : [{}];
    if (inputs.length) return inputs;
    throw new Error(
      sources.some((source) => source.extensions.length) ? "Choose a file first." : "Type an input first.",
    );
  }

  /** The Nth value of each source goes with the Nth of the others, and a single value with all. */
  #readRow({ editors }, byLine) {
    const columns = Object.entries(editors).map(([name, editor]) => [name, editor.values(byLine)]);
    const count = Math.max(...columns.map(([, values]) => values.length));
    for (const [name, { length }] of count ? columns : []) {
      if (!length && this.#sources[name].extensions.length) throw new Error(`Choose a file for ${name}.`);
      if (length > 1 && length < count)
        throw new Error(`There are ${length} values for ${name}. Give one, or ${count}.`);
    }
    const inputAt = (index) =>
      columns.map(([name, values]) => [name, values.length > 1 ? values[index] : (values[0] ?? "")]);
    return Array.from({ length: count }, (_, index) => Object.fromEntries(inputAt(index)));
  }

  #newRow() {
    const editors = Object.entries(this.#sources).map(([name, source]) => [name, editorFor(source)(name, source)]);
    const remove = element("button", { type: "button", className: "remove" }, "Remove this input");
    const view = element("div", { className: "row" }, ...editors.map(([, editor]) => editor.view), remove);
    const row = { view, editors: Object.fromEntries(editors) };
    remove.onclick = () => this.#remove(row);
    this.#rows.push(row);
    this.view.append(view);
    return row;
  }

  #remove(row) {
    const index = this.#rows.indexOf(row);
    this.#rows.splice(index, 1);
    row.view.remove();
    controlsIn((this.#rows[index] ?? this.#rows.at(-1)).view)[0].focus();
    this.#save();
  }

  #save() {
    remember(
      this.#shape,
      this.#rows.map((row) => textBoxesIn(row.view).map((box) => box.value)),
    );
  }
}
