// Runs the model for page.js, off the page's own thread.

import { load } from "./index.js";

const fail = (error) => postMessage({ error: error.message });

load({ onProgress: (progress) => postMessage({ progress }) }).then((model) => {
  onmessage = ({ data }) =>
    model.generate(data.inputs, data.settings).then((outputs) => postMessage({ outputs }), fail);
  postMessage({ ready: { fields: model.fields, settings: model.settings } });
}, fail);
