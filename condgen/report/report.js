// The report's script: shows where an output word attended, plays a recording from it, and reads values off curves.

const numbers = (text) => (text ? text.split(" ").map(Number) : []);
const wordAt = (node) => node.closest?.(".token");

// The places of the word's input, each with its share of the largest weight; and the `peak`, which has that weight.
function attention(word) {
  const all = numbers(word.dataset.weights);
  const places = [...word.closest(".case").querySelectorAll("[data-position]")];
  const weights = places.map((place) => numbers(place.dataset.position).reduce((sum, at) => sum + (all[at] ?? 0), 0));
  const most = weights.reduce((a, b) => Math.max(a, b), 1);
  return {
    shares: new Map(places.map((place, at) => [place, weights[at] / most])),
    peak: places[weights.indexOf(most)],
  };
}

// The second of a recording at which a word begins: back from its peak, while the weight stays at half or more.
function startOf({ shares, peak }) {
  let place = peak;
  while (place && shares.get(place.previousElementSibling) >= 0.5) place = place.previousElementSibling;
  return Number(place?.dataset.start);
}

let shownWord;

// Lights what the word attended to, and says its probability beside it. Without a word, it only clears the last one.
function show(word) {
  if (shownWord) light(shownWord, false);
  if (word) light(word, true);
  shownWord = word;
}

function light(word, isOn) {
  const { shares, peak } = attention(word);
  const note = word.closest(".case").querySelector(".chance");
  for (const [place, share] of shares) {
    place.style.setProperty("--weight", isOn && share ? 0.8 * share : "");
    place.classList.toggle("lit", isOn && share >= 0.5);
    place.classList.toggle("peak", isOn && place === peak);
  }
  note.textContent = isOn ? describe(word, startOf({ shares, peak })) : "";
  if (isOn && peak) reveal(peak);
  if (isOn) putBeside(note, word);
}

function describe(word, start) {
  const notes = [`p = ${Math.exp(word.dataset.logProb).toPrecision(2)}`];
  if ("copied" in word.dataset) notes.push("likely copied");
  if (start >= 0) notes.push(`at ${start.toFixed(1)} s`);
  return notes.join(", ");
}

// Scrolls the input's own pane. Scrolling the page would move the word from under the pointer.
function reveal(place) {
  const pane = place.closest(".input");
  const inner = place.getBoundingClientRect();
  const outer = pane.getBoundingClientRect();
  const offset = (start, end) =>
    inner[start] < outer[start] || inner[end] > outer[end]
      ? (inner[start] + inner[end] - outer[start] - outer[end]) / 2
      : 0;
  pane.scrollBy(offset("left", "right"), offset("top", "bottom"));
}

// Under the word, where it hides none of the input; or above it, at the bottom of the screen.
function putBeside(note, word) {
  const at = [...word.getClientRects()].at(-1);
  const frame = word.closest(".case").getBoundingClientRect();
  const height = note.offsetHeight + 4;
  const top = at.bottom + height > innerHeight ? at.top - height : at.bottom + 4;
  note.style.top = `${top - frame.top}px`;
  note.style.left = `${Math.max(Math.min(at.left - frame.left, frame.width - note.offsetWidth), 0)}px`;
}

// Attention may miss a word's first sound, so the recording starts a little earlier.
function play(word) {
  const found = attention(word);
  const start = startOf(found);
  const player = found.peak?.closest(".input").nextElementSibling;
  if (Number.isNaN(start) || !(player instanceof HTMLMediaElement)) return;
  for (const other of document.querySelectorAll("audio, video")) if (other !== player) other.pause();
  player.currentTime = Math.max(start - 0.1, 0);
  player.play().catch((error) => {
    if (error.name !== "AbortError") throw error; // that one only says that it was paused before it began
  });
}

// It follows the pointer's moves, so a page that scrolls under a resting pointer leaves the keyboard's word alone.
addEventListener("mousemove", (event) => {
  const word = wordAt(event.target) ?? wordAt(document.activeElement);
  if (word !== shownWord) show(word);
});
addEventListener("focusin", (event) => {
  const word = wordAt(event.target);
  if (word?.matches(":focus-visible")) {
    for (const part of [word.closest(".case"), word]) part.scrollIntoView({ block: "nearest" });
  }
  show(word);
});
addEventListener("focusout", () => show());
addEventListener("click", (event) => wordAt(event.target) && play(event.target));
addEventListener("keydown", (event) => {
  if (event.key === "Escape") show();
  if (["Enter", " "].includes(event.key) && event.target.matches(".token[role=button]")) {
    event.preventDefault();
    play(event.target);
  }
});
for (const word of document.querySelectorAll(".case:has([data-start]) .token")) word.setAttribute("role", "button");

// The index of the value that is nearest to another.
const nearest = (values, to) =>
  values.reduce((best, value, at) => (Math.abs(value - to) < Math.abs(values[best] - to) ? at : best), 0);

// Each curve says one of its values: at first that of the kept step, and then the one that is pointed at.
for (const chart of document.querySelectorAll(".chart")) {
  const curve = JSON.parse(chart.dataset.curve);
  const svg = chart.querySelector("svg");
  const points = [...chart.querySelector("polyline").points];
  const marker = chart.querySelector(".marker");
  const steps = curve.map(([step]) => step);
  const offsets = points.map(({ x }) => x);
  const kept = nearest(steps, chart.dataset.kept);
  let shown;

  function mark(index) {
    shown = Math.min(Math.max(index, 0), curve.length - 1);
    const step = curve[shown][0].toLocaleString("en");
    const value = curve[shown][1].toLocaleString("en", { maximumSignificantDigits: 4 });
    chart.querySelector("output").textContent = `${value} at step ${step}`;
    marker.setAttribute("transform", `translate(${points[shown].x} ${points[shown].y})`);
  }

  function pointAt(event) {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    mark(nearest(offsets, x));
  }

  mark(kept);
  for (const type of ["pointermove", "pointerdown"]) svg.addEventListener(type, pointAt);
  svg.addEventListener("mouseleave", () => mark(kept));
  svg.addEventListener("keydown", (event) => {
    const index = { ArrowLeft: shown - 1, ArrowRight: shown + 1, Home: 0, End: curve.length }[event.key];
    if (index === undefined) return;
    event.preventDefault();
    mark(index);
  });
}
