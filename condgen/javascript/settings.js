// Checks a call's settings against their `schemas`, which export takes from config/search.py.

import { closest, isObject, refuse } from "./strings.js";

/** The `stored` settings with those `given`. Null restores a schema's default. */
export function checkSettings(given, stored, schemas, writesRecords) {
  if (!isObject(given)) refuse("The settings must be an object, such as { beam: 4 }.");
  const { sentences = null, ...changes } = given;
  if (sentences !== null && sentences !== false) refuse("sentences may only be false, to search each input whole.");
  const names = Object.keys(schemas);
  for (const name of Object.keys(changes).filter((name) => !names.includes(name))) {
    const meant = closest(name.toLowerCase(), names);
    refuse(`There is no setting '${name}'. ${meant ? `Did you mean '${meant}'?` : `There are: ${names.join(", ")}.`}`);
  }
  /** @type {Record<string, any>} */
  const settings = { sentences };
  for (const name of names) {
    const { type, minimum, exclusiveMinimum, maximum, description } = schemas[name];
    const value = (changes[name] === undefined ? stored[name] : changes[name]) ?? schemas[name].default;
    const isNumber = type === "integer" ? Number.isSafeInteger(value) : typeof value === "number" && !isNaN(value);
    const fits = isNumber && !(value < minimum || value <= exclusiveMinimum || value > maximum);
    if (value !== null && !fits) refuse(`${name} must be ${description}, not the ${typeof value} ${value}.`);
    settings[name] = value;
  }
  for (const name of writesRecords ? ["min_length", "no_repeat_ngram"] : []) {
    if (changes[name]) refuse(`'${name}' is for free text, and this model's outputs keep to a schema. Leave it out.`);
    settings[name] = 0;
  }
  const { beam, n_best, min_length, max_length } = settings;
  if (n_best > beam) refuse(`n_best is ${n_best} but the beam is ${beam}. Widen the beam.`);
  if (min_length > (max_length ?? Infinity)) refuse("min_length is more than max_length. Lower it.");
  return settings;
}
