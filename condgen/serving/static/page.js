// The page: builds the form for the server's model, sends its inputs, and lists the results.

import { describeModel, generate, hasKey, InputError } from "./api.js";
import { element, isOffered, offer, recall, remember, ui } from "./dom.js";
import { Inputs, takesText } from "./inputs.js";
import { parseDelimited } from "./parsing.js";
import { failureOf, resultOf } from "./results.js";
import { readSettings, SettingError, showSettings } from "./settings.js";

const PARALLEL_REQUESTS = 4;
let model, inputs;
let run = new AbortController();

const currentTask = () => model.tasks[ui.task.value];

/** Asks which model the server has, and builds the form anew if that has changed. */
async function connect(signal) {
  const served = await describeModel(signal);
  if (JSON.stringify(served) === JSON.stringify(model)) return;
  if (model)
    ui.notice.textContent = `The server was started again, with another model or other settings: ${served.name}.`;
  model = served;
  document.title = ui.name.textContent = model.name;
  ui.task.replaceChildren(
    ...Object.keys(model.tasks).map((name) => new Option(name, name, false, name === recall("task"))),
  );
  offer(ui.task, ui.task.length > 1);
  showTask();
  ui.form.hidden = ui.generate.hidden = false;
  ui.api.hidden = hasKey(); // a link cannot send it
}

function showTask() {
  const task = currentTask();
  const sources = Object.values(task.sources);
  inputs = Inputs.of(task.sources);
  if (!inputs.view.isConnected) ui.inputs.replaceChildren(inputs.view);
  ui.add.hidden = !sources.length;
  ui.example.hidden = !sources.length || sources.some((source) => source.example === null);
  offer(ui.lines, sources.some(takesText));
  showSettings(task);
  ui.results.replaceChildren();
}

async function submit() {
  run.abort();
  const thisRun = (run = new AbortController());
  ui.refusal.textContent = "";
  ui.results.replaceChildren();
  showProgress("Generating…", { isBusy: true });
  try {
    await connect(thisRun.signal);
    await answerAll(readInputs(), readSettings(), thisRun.signal);
  } catch (error) {
    if (!thisRun.signal.aborted) refuse(error);
  }
  if (thisRun.signal.aborted) return;
  stop();
  ui.answer.scrollIntoView({ block: "nearest" });
}

function readInputs() {
  const found = inputs.read(isOffered(ui.lines) && ui.lines.checked);
  checkCount(found);
  return found;
}

function checkCount({ length }) {
  if (length > model.max_inputs) throw new Error(`That is ${length} inputs. Give up to ${model.max_inputs} at once.`);
}

/** Each input has a request of its own, so a bad one fails alone. The server batches those that come together. */
async function answerAll(found, settings, signal) {
  const places = found.map(() => element("li", { hidden: true }));
  ui.results.append(...places);
  const [waiting, task] = [found.entries(), ui.task.value];
  let done = 0;

  async function work() {
    for (const [index, input] of waiting) {
      const result = await answer(task, input, settings, signal);
      signal.throwIfAborted();
      places[index].replaceWith(result);
      showProgress(`Generating… ${++done} of ${found.length}`, { isBusy: true });
    }
  }

  await Promise.all(Array.from({ length: PARALLEL_REQUESTS }, work));
}

async function answer(task, input, settings, signal) {
  try {
    const output = await generate(model, task, input, settings, signal);
    if (model.tasks[task].is_calibrated && output.confidence === null) {
      ui.notice.textContent ||= "There is no confidence, since the model was calibrated for other settings.";
    }
    return resultOf(input, output);
  } catch (error) {
    if (error instanceof InputError) return failureOf(input, error.message);
    throw error;
  }
}

function stop(message = "") {
  run.abort();
  showProgress(message, { isBusy: false });
}

function showProgress(message, { isBusy }) {
  if (!isBusy && document.activeElement === ui.cancel) ui.generate.focus();
  ui.cancel.hidden = !isBusy;
  ui.progress.textContent = message;
}

function refuse(error) {
  ui.refusal.textContent = error.message;
  if (error instanceof SettingError) {
    ui.settings.open = true;
    error.control.focus();
  }
}

/** Rows from a spreadsheet or a CSV file, pasted anywhere in a table's form, fill a form each. */
function pasteRows(event) {
  const name = event.target.closest(".table")?.name;
  if (name === undefined) return;
  const { fields } = currentTask().sources[name];
  clearMessages();
  try {
    const table = parseDelimited(event.clipboardData.getData("text/plain"), fields);
    if (!table) return;
    checkCount(table.rows);
    for (const row of table.rows) inputs.put({ [name]: row });
    const unknown = new Set(table.rows.flatMap(Object.keys).filter((column) => !fields.includes(column)));
    if (unknown.size)
      ui.notice.textContent = `Left out, since the model has no such field: ${[...unknown].join(", ")}.`;
    if (!table.hasHeader)
      ui.notice.textContent = "The rows had no header, so their cells went into the fields in order.";
  } catch (error) {
    refuse(error);
    ui.refusal.scrollIntoView({ block: "nearest" });
  }
  event.preventDefault();
}

function clearMessages() {
  ui.notice.textContent = ui.refusal.textContent = "";
}

ui.form.oninput = clearMessages;
ui.form.onpaste = pasteRows;
ui.form.onsubmit = (event) => {
  event.preventDefault();
  submit();
};
ui.form.onkeydown = (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  submit();
};
ui.task.onchange = () => {
  remember("task", ui.task.value);
  stop();
  showTask();
};
ui.add.onclick = () => inputs.add();
ui.example.onclick = () => {
  clearMessages();
  inputs.put(Object.fromEntries(Object.entries(currentTask().sources).map(([name, source]) => [name, source.example])));
};
ui.cancel.onclick = () => stop("Cancelled.");

connect().catch(refuse);
