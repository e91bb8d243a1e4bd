// The page to try the model in. Whatever a user or the model wrote is shown as text.

const ui = /** @type {Record<string, any>} */ (
  Object.fromEntries(Array.from(document.querySelectorAll("[id]"), (node) => [node.id, node]))
);
const element = (tag, properties, ...children) => {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
};
let exported; // the model's own settings
let began; // the time of the last request

const handlers = {
  progress({ loaded, total }) {
    const megabytes = (bytes) => (bytes / 1e6).toFixed(1);
    Object.assign(ui.progress, { max: total, value: loaded });
    ui.status.textContent = `Loading the model: ${megabytes(loaded)} of ${megabytes(total)} MB`;
    if (loaded === total) {
      ui.progress.removeAttribute("value");
      ui.status.textContent = "Loading the runtime, which takes 15 MB the first time…";
    }
  },
  ready({ fields, settings }) {
    exported = settings;
    const boxes = fields.map((name) => element("label", {}, name, element("input", { name, dir: "auto" })));
    ui.fields.append(...boxes);
    ui.label.hidden = boxes.length > 0;
    ui.count.value = settings.n_best;
    ui.form.hidden = false;
    finish("", []);
  },
  outputs([output]) {
    finish(
      `${Math.round(performance.now() - began)} ms`,
      (output.n_best.length ? output.n_best : [output]).flatMap(view),
    );
  },
  error(message) {
    const text = message.replace(/^input 1: (.)/, (_, letter) => letter.toUpperCase());
    finish("", [element("p", { className: "refused" }, text)]);
  },
};

function view({ text, record, confidence, accepted, finished }) {
  const rounded = (Math.floor(100 * confidence) / 100).toFixed(2); // down, since 1.00 would claim certainty
  const notes = [
    confidence !== null && `${accepted ? "Accepted" : "Not accepted"}, with a confidence of ${rounded}.`,
    !finished && "It was cut off at the length limit.",
  ].filter(Boolean);
  const shown = record ? JSON.stringify(record, null, 2) : text;
  const main = element("p", { className: record ? "text record" : "text", dir: "auto" }, shown);
  return [main, ...notes.map((note) => element("p", { className: "note" }, note))];
}

function finish(status, nodes) {
  ui.progress.hidden = true;
  ui.generate.ariaDisabled = null;
  ui.status.textContent = status;
  ui.output.replaceChildren(...nodes);
}

const worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
worker.onmessage = ({ data }) => Object.entries(data).forEach(([kind, value]) => handlers[kind](value));
worker.onerror = () => handlers.error("A script of this folder is damaged or missing. Copy the folder again, whole.");

ui.form.onsubmit = (event) => {
  event.preventDefault();
  if (ui.generate.ariaDisabled) return;
  const boxes = Array.from(ui.fields.querySelectorAll("input"), ({ name, value }) => [name, value]);
  const input = boxes.length ? Object.fromEntries(boxes) : ui.text.value;
  const n_best = ui.count.valueAsNumber;
  finish("Generating…", []);
  ui.generate.ariaDisabled = "true"; // `disabled` would take the keyboard's focus away
  began = performance.now();
  worker.postMessage({ inputs: [input], settings: { n_best, beam: Math.max(exported.beam, n_best) } });
};
ui.text.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) ui.generate.click();
};
