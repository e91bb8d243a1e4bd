// An output's confidence under a calibration, as in inference/confidence.py.

import { strip } from "./strings.js";

export const REJECTED = { confidence: 0, accepted: false };
const [LEAST_LOSS, MOST_LEAD] = [0.005, 8];
const dot = (weights, features) => features.reduce((sum, feature, index) => sum + weights[index] * feature, 0);

export class Judge {
  constructor({ formula, proof, setup, pairs }) {
    this.formula = formula;
    this.threshold = proof.threshold;
    this.setup = setup;
    this.common = new Set(pairs.map(String));
  }

  /** Whether it was calibrated on this graph, and with this search. */
  holdsFor(graph, settings, schemas) {
    const isSame = (name) => settings[name] === (this.setup.settings[name] ?? schemas[name].default);
    return this.setup.weights === graph && Object.keys(schemas).every((name) => name === "batch_size" || isSame(name));
  }

  /** The `confidence` and `accepted` of an output for the input with these token `ids`. */
  verdict({ text, tokens, finished, log_prob }, lead, ids) {
    if (!finished || !strip(text) || !Number.isFinite(log_prob)) return REJECTED;
    const pairs = this.common.size ? ids.map((id, index) => `${ids[index - 1] ?? 0},${id}`) : [];
    const features = [
      -Math.log(LEAST_LOSS + Math.max(-log_prob, 0) / (tokens.length + 1)),
      Math.max(Math.min(lead, MOST_LEAD), -MOST_LEAD),
      Math.log((1 + pairs.filter((pair) => this.common.has(pair)).length) / Math.sqrt(pairs.length || 1)),
      Math.log(tokens.length + 1),
      1,
    ];
    const { right, familiar, slopes, shift } = this.formula;
    const score = dot(right, features) + Math.min(0, dot(familiar, features));
    const confidence = (1 + Math.tanh((shift + score * slopes[Number(score >= 0)]) / 2)) / 2;
    return { confidence, accepted: this.threshold !== null && confidence >= this.threshold };
  }
}
