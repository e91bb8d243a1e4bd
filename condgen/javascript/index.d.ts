/** A text; a table, as an object, an array, JSON or `field[value]` pairs; or an object with each of several sources. */
export type Input =
  | string
  | number
  | boolean
  | null
  | undefined
  | readonly Input[]
  | { readonly [field: string]: Input };

/** The search's settings. One that is left out is as the model was exported; null restores condgen's own default. */
export interface Settings {
  /** Hypotheses kept for each input; 1 is greedy search. */
  beam?: number | null;
  /** Outputs to return for each input, at most `beam`. */
  n_best?: number | null;
  /** Drops each hypothesis whose log-probability is this far below the best. */
  margin?: number | null;
  /** Outputs are ranked by log-probability / length ** this. */
  length_penalty?: number | null;
  /** The fewest tokens in an output. */
  min_length?: number | null;
  /** The most tokens in an output. By default it follows the training data and the input. */
  max_length?: number | null;
  /** Makes the default `max_length` this times the input's positions, plus 5. */
  max_length_ratio?: number | null;
  /** No sequence of this many tokens may stand twice in an output. */
  no_repeat_ngram?: number | null;
  /** Inputs that are decoded together. */
  batch_size?: number | null;
  /** False searches each input whole, where a translation model would split a paragraph into sentences. */
  sentences?: false | null;
}

export interface Generation {
  text: string;
  /** The object that `text` is the JSON of, if the model writes records and the input was not blank. */
  record: Record<string, any> | null;
  /** The probability that it is right; null unless the model is calibrated for this search. */
  confidence: number | null;
  /** Whether that reaches the calibration's threshold; or null likewise. */
  accepted: boolean | null;
  /** False if it was cut off at the length limit. */
  finished: boolean;
  /** Its ids, without STOP. */
  tokens: number[];
  /** The natural log of its probability. */
  log_prob: number;
  /** What outputs are ranked by: `log_prob` under the length penalty. */
  score: number;
  /** The best outputs, this one first, where more than one was asked for. */
  n_best: Generation[];
  /** If the input was split into sentences, the output for each. */
  pieces: Generation[];
}

export interface Model {
  /** The keys of an input, for a model of flat tables or of several sources; else empty. */
  readonly fields: string[];
  /** The settings that it was exported with. */
  readonly settings: Settings;
  /** One output for each input, in order. Rejects with a `CondgenError` for a bad input or setting. */
  generate(inputs: readonly Input[], settings?: Settings): Promise<Generation[]>;
  /** The arrays that the graph gets for an input that is searched whole, by their names there. */
  featurize(input: Input): Record<string, number[] | number[][]>;
  /** Frees the graph's memory, once the calls that were made before have ended. */
  release(): Promise<void>;
}

/** Bad input: a text, a setting or a file. The message names the cause. */
export class CondgenError extends Error {}

/** Opens the model beside this module. `onProgress` is told how many of its bytes have arrived. */
export function load(options?: { onProgress?: (progress: { loaded: number; total: number }) => void }): Promise<Model>;
