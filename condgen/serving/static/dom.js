// What the page's parts share: its elements, and the storage that lasts as long as the tab.

/** The elements of index.html, by their ids. */
export const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));

/** A new element. A child that is a string stays text, whatever it holds. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Shows or hides a control with its label. */
export function offer(control, isOffered) {
  control.closest("label").hidden = !isOffered;
}

export const isOffered = (control) => !control.closest("label").hidden;

/** A file's name, under its picture or a player if the browser can show it. */
export function figureOf(file) {
  const src = URL.createObjectURL(file);
  const picture = element("img", { src, alt: "" });
  picture.onerror = () => {
    const video = element("video", { src, controls: true, onerror: () => video.remove() });
    video.onloadedmetadata = () => video.videoHeight || video.replaceWith(element("audio", { src, controls: true }));
    picture.replaceWith(video);
  };
  return element("figure", {}, picture, element("figcaption", {}, file.name));
}

// A browser may forbid storage, or have it full. The page then works on, and forgets at a reload.

export function remember(name, value) {
  try {
    sessionStorage.setItem(name, JSON.stringify(value));
  } catch {
    // as above
  }
}

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(name));
  } catch {
    return null;
  }
}
