// Calls the server, and asks for its key if it wants one.

import { recall, remember, ui } from "./dom.js";

let key = recall("key");

/** A fault of one input, which leaves the others to be answered. */
export class InputError extends Error {}

export const hasKey = () => Boolean(key);

/** What `GET /model` says. */
export const describeModel = (signal) => call("model", { signal });

/** The output for one input, which holds a text, a table or a File under each source's name. */
export async function generate(model, task, input, settings, signal) {
  const sent = {};
  for (const [name, value] of Object.entries(input)) {
    sent[name] = value instanceof File ? await asUpload(value, model.tasks[task].sources[name], model) : value;
  }
  const body = JSON.stringify({ task, inputs: ["" in sent ? sent[""] : sent], ...settings });
  try {
    return (await call("generate", { method: "POST", body, signal })).outputs[0];
  } catch (error) {
    const [, fault] = error.message.match(/^input 1: (.*)/s) ?? [];
    throw fault ? new InputError(inUsersWords(fault, Object.values(input))) : error;
  }
}

async function call(route, options) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(route, { ...options, headers }).catch(() => {
    throw new Error("The server does not answer. It may have been stopped: start it, and try again.");
  });
  if (response.status === 401) {
    await askForKey();
    return call(route, options);
  }
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  throw new Error(body?.detail ?? `The server failed (${response.status}). Its log says why.`);
}

async function askForKey() {
  if (!ui.lock.open) {
    ui.why.textContent = key ? "The server did not take that key." : "This server needs its key.";
    ui.key.value = ui.lock.returnValue = "";
    ui.lock.showModal();
  }
  await new Promise((resolve) => ui.lock.addEventListener("close", resolve, { once: true }));
  if (!ui.lock.returnValue) throw new Error("This server needs its key. Reload the page to give it.");
  key = ui.key.value.trim();
  remember("key", key);
}

async function asUpload(file, { extensions }, model) {
  const extension = extensions.find((ending) => file.name.toLowerCase().endsWith(ending));
  if (!extension) {
    throw new InputError(`${file.name} is not a file that this model reads. It reads ${extensions.join(", ")}.`);
  }
  const limit = (model.max_body * 3) / 4; // base64 writes 3 bytes as 4
  if (file.size > limit) throw new InputError(`${file.name} is too large. This server takes up to ${limit / 1e6} MB.`);
  const reader = new FileReader();
  reader.readAsDataURL(file);
  await new Promise((resolve) => (reader.onloadend = resolve));
  if (reader.error) throw new InputError(`${file.name} could not be read. Choose it again.`);
  return { base64: reader.result.split(",")[1] ?? "", extension };
}

/** The server's message as a sentence, in which each file has the name that the user knows it by. */
function inUsersWords(fault, values) {
  return fault
    .replace(/^(?!upload-)./, (first) => first.toUpperCase())
    .replace(/upload-1-(\d+)\.\w+/g, (stored, source) => values[source]?.name ?? stored);
}
