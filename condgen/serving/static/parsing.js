// Reads what a user typed or pasted: lines, JSON, and rows from a spreadsheet or a CSV file.

/** The object or array that a text is the JSON of, or else null. Numbers become strings, so 101.0 stays as written. */
export function parseJson(text) {
  try {
    const parsed = JSON.parse(text, (key, value, context) => (typeof value === "number" ? context.source : value));
    return typeof parsed === "object" ? parsed : null;
  } catch {
    return null;
  }
}

/** The lines that are not blank. JSON that runs over several counts as one, even if it has a fault. */
export function splitLines(text) {
  const isJson = parseJson(text) || /^[\s[]*[[{] *\n/.test(text);
  return isJson ? [text] : text.split("\n").filter((line) => line.trim());
}

/** The rows of a table in any form: with a header, as JSON, or as a line of field[value] pairs for each. */
export function parseRows(text, fields) {
  const table = parseDelimited(text, fields);
  if (table?.hasHeader) return table.rows;
  return splitLines(text).flatMap((line) => {
    if (/[[{]/.test(line)) return parseJson(line) ?? line;
    throw new Error(`The pasted rows need a first line that names their columns, from: ${fields.join(", ")}.`);
  });
}

/**
 * Rows whose cells stand between tabs, commas or semicolons, as `{ rows, hasHeader }`; or null for any other text.
 * Each row is an object. Without a header, its cells go to the `fields` in order.
 */
export function parseDelimited(text, fields) {
  const grids = ["\t", ",", ";"].map((delimiter) => splitCells(text, delimiter));
  const named = grids.find((grid) => grid.length > 1 && isHeader(grid[0], fields));
  if (named) return { rows: asObjects(named.slice(1), named[0].map(fieldName)), hasHeader: true };
  if (/^\s*[[{]|\]\s*$/.test(text)) return null;

  // One value may hold commas by chance, but no tabs.
  const [tabbed] = grids;
  const fillsFields = (grid) => grid.length > 1 && grid.every((cells) => cells.length === fields.length);
  const bare = tabbed[0]?.length > 1 ? tabbed : grids.find(fillsFields);
  return bare ? { rows: asObjects(bare, fields), hasHeader: false } : null;
}

function splitCells(text, delimiter) {
  const cell = new RegExp(
    `(?: *"(?<quoted>[^"]*(?:""[^"]*)*)" *|(?<plain>[^${delimiter}\n]*))(?<end>[${delimiter}\n])`,
    "g",
  );
  const grid = [[]];
  for (const { groups } of `${text}\n`.replace(/\r\n?/g, "\n").matchAll(cell)) {
    grid.at(-1).push((groups.plain ?? groups.quoted.replaceAll('""', '"')).trim());
    if (groups.end === "\n") grid.push([]);
  }
  return grid.filter((cells) => cells.some(Boolean));
}

/** A column's name as the model spells its fields. */
const fieldName = (cell) =>
  cell
    .normalize()
    .toLowerCase()
    .replace(/[\s_]+/g, " ");

function isHeader(cells, fields) {
  const known = cells.filter((cell) => fields.includes(fieldName(cell)));
  return 2 * known.length >= Math.min(cells.length, fields.length);
}

function asObjects(grid, names) {
  const repeated = names.find((name, column) => name && names.indexOf(name) < column);
  if (repeated) throw new Error(`Two of the pasted columns are called “${repeated}”. Leave one out.`);
  return grid.map((cells, row) => {
    if (cells.slice(names.length).some(Boolean)) {
      throw new Error(
        `Pasted row ${row + 1} has ${cells.length} cells, for ${names.length} columns. ` +
          "Copy the header too, and put double quotes around a cell that holds a comma.",
      );
    }
    return Object.fromEntries(
      names.map((name, column) => [name, cells[column]]).filter(([name, cell]) => name && cell),
    );
  });
}
