// The settings of the search. Each control's default is the server's, and a request holds only what the user changed.

import { isOffered, offer, recall, remember, ui } from "./dom.js";

const MAX_PHRASES = 8;
const MAX_PHRASE_LENGTH = 200;
const CONTROLS = [ui.lines, ...ui.settings.querySelectorAll("input, select, textarea")];
let task;

/** A fault in a setting, with the control to mend it in. */
export class SettingError extends Error {
  constructor(control, message) {
    super(message);
    this.control = control;
  }
}

const stateOf = (control) => (control.type === "checkbox" ? "checked" : "value");
const defaultOf = (control) => (control.type === "checkbox" ? control.defaultChecked : (control.defaultValue ?? ""));
const isChanged = (control) => isOffered(control) && control[stateOf(control)] !== defaultOf(control);

/** Shows the settings that a task takes, with the user's earlier changes. */
export function showSettings(described) {
  task = described;
  const { method, beam, n_best: count, temperature, require = [] } = task.search;
  ui.lines.defaultChecked = task.reads_lines;
  ui.sample.defaultChecked = method === "sample";
  ui.beam.defaultValue = beam ?? "";
  ui.count.defaultValue = count ?? "";
  ui.temperature.defaultValue = temperature ?? "";
  ui.require.defaultValue = require.join("\n");

  const changes = recall("settings") ?? {};
  for (const control of CONTROLS) control[stateOf(control)] = changes[control.id] ?? defaultOf(control);
  offerControls();
  ui.settings.hidden = !Object.keys(task.search).length;
  ui.settings.open ||= CONTROLS.some((control) => control !== ui.lines && isChanged(control));
}

function offerControls() {
  const { search } = task;
  offer(ui.count, "n_best" in search);
  offer(ui.sample, "method" in search);
  const isSampled = isOffered(ui.sample) && ui.sample.checked;
  offer(ui.beam, "beam" in search && !isSampled && search.method !== "exact");
  offer(ui.temperature, isSampled);
  offer(ui.require, "require" in search);
  offer(ui.sentences, task.can_split);
  offer(ui.language, task.can_split && ui.sentences.value === "always");
}

function onChange() {
  offerControls();
  const changes = CONTROLS.filter(isChanged).map((control) => [control.id, control[stateOf(control)]]);
  remember("settings", Object.fromEntries(changes));
}

/** The part of a request's body that the changed settings make. */
export function readSettings() {
  const search = {};
  if (isChanged(ui.count)) search.n_best = readNumber(ui.count);
  if (isChanged(ui.beam)) search.beam = readNumber(ui.beam);
  if (isOffered(ui.beam) && ui.count.valueAsNumber > ui.beam.valueAsNumber) search.beam = ui.count.valueAsNumber;
  if (isChanged(ui.sample)) search.method = ui.sample.checked ? "sample" : "beam";
  if (isChanged(ui.temperature)) search.temperature = readNumber(ui.temperature);
  if (isChanged(ui.require)) search.require = readPhrases(ui.require);
  if (isOffered(ui.temperature) && isOffered(ui.require) && ui.require.value.trim()) {
    throw new SettingError(ui.require, "A sample cannot be made to hold phrases. Clear them, or turn sampling off.");
  }
  const sentences = ui.sentences.value === "always" && (ui.language.value.trim() || true);
  return { ...(Object.keys(search).length && { search }), ...(isChanged(ui.sentences) && { sentences }) };
}

function readNumber(box) {
  if (box.validity.valid) return box.valueAsNumber;
  const kind = box.step === "any" ? "a number" : "a whole number";
  throw new SettingError(box, `${box.labels[0].textContent.trim()} must be ${kind} from ${box.min} to ${box.max}.`);
}

function readPhrases(box) {
  const phrases = box.value
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
  if (phrases.length <= MAX_PHRASES && phrases.every((phrase) => phrase.length <= MAX_PHRASE_LENGTH)) return phrases;
  throw new SettingError(box, `Give up to ${MAX_PHRASES} phrases, each of up to ${MAX_PHRASE_LENGTH} characters.`);
}

for (const control of CONTROLS) control.addEventListener("input", onChange);
