// Fetches the model's files and the npm packages, in Node, under a bundler, and in a page that has none.

import { refuse } from "./strings.js";

const HERE = import.meta.url; // in a variable, so that bundlers leave the addresses below alone
export const IN_NODE = HERE.startsWith("file:");
const unbundled = (name) => import(/* @vite-ignore */ /* webpackIgnore: true */ name);

/** @returns {never} */
export function damaged(name, cause) {
  return refuse(`${name} is damaged or missing (${cause.message ?? cause}). Copy the model's folder again, whole.`);
}

/** A file's bytes. `onBytes` is told the size of each part as it arrives. */
export async function read(url, onBytes = (size) => size) {
  if (IN_NODE) {
    const bytes = await (await unbundled("node:fs/promises")).readFile(url);
    onBytes(bytes.length);
    return bytes;
  }
  const response = await fetch(url, { cache: "no-cache" }); // or one export's files could mix with another's
  if (!response.ok || !response.body) throw new Error(`the server answered ${response.status}`);
  const counter = new TransformStream({
    transform(part, stream) {
      onBytes(part.length);
      stream.enqueue(part);
    },
  });
  return new Uint8Array(await new Response(response.body.pipeThrough(counter)).arrayBuffer());
}

/** The contents of model.js's `files` by name, checked against their sums; those of a JSON file parsed. */
export async function readFiles(files, onProgress) {
  const total = Object.values(files).reduce((sum, { size = 0 }) => sum + size, 0);
  let loaded = 0;
  const contents = async (name, { url, size, sha256 }) => {
    const bytes = await read(url, (more) => size && onProgress?.({ loaded: (loaded += more), total }));
    const digest = sha256 && (await crypto.subtle?.digest("SHA-256", bytes)); // which a page on plain HTTP lacks
    const sum = Array.from(new Uint8Array(digest), (byte) => byte.toString(16).padStart(2, "0")).join("");
    if (size && (bytes.length !== size || (sum && sum !== sha256))) throw new Error("it has changed since the export");
    return [name, name.endsWith(".json") ? JSON.parse(new TextDecoder().decode(bytes)) : bytes];
  };
  const reading = Object.entries(files).map(([name, file]) => contents(name, file).catch((why) => damaged(name, why)));
  return Object.fromEntries(await Promise.all(reading));
}

export const inPackages = (path) => new URL(`node_modules/${path}`, HERE);
export const notInstalled = (path) => (why) => refuse(`${path} cannot be loaded (${why.message}). Run 'npm install'.`);

/**
 * A package's module straight from node_modules, for a page or a worker that cannot import it by name.
 * It is imported from a blob, since many servers give an .mjs file a type that browsers refuse.
 */
export async function importFile(path, cause) {
  const missing = notInstalled(IN_NODE ? "A package" : path);
  const source = IN_NODE ? missing(cause) : await read(inPackages(path)).catch(missing);
  return unbundled(URL.createObjectURL(new Blob([source], { type: "text/javascript" }))).catch(missing);
}

export function importRuntime() {
  return import("#runtime").catch(async (cause) => {
    const runtime = await importFile("onnxruntime-web/dist/ort.wasm.bundle.min.mjs", cause);
    runtime.env.wasm.wasmPaths = { wasm: inPackages("onnxruntime-web/dist/ort-wasm-simd-threaded.wasm").href };
    runtime.env.wasm.numThreads = 1;
    return runtime;
  });
}

export function importTokenizers() {
  const path = "@huggingface/tokenizers/dist/tokenizers.min.mjs";
  return import("@huggingface/tokenizers").catch((cause) => importFile(path, cause));
}
