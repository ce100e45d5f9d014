// Names come from users, so they enter the page as text nodes only, never as markup.

const TONES = { ok: "good", waiting: "idle", moved: "warn", muted: "warn" };
const COLOURS = ["#ffb454", "#ff7eb6", "#b5e061", "#c9a2ff", "#ff8f6b", "#f4e96b"];

export const byId = (id) => document.getElementById(id);
export const toneOf = (state) => TONES[state] ?? "bad";
export const labelOf = (source) => source.name ?? `#${source.id}`;
export const html = (tag, ...rest) => fill(document.createElement(tag), ...rest);
export const svg = (tag, ...rest) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

export function coloured(element, id) {
  element.style.setProperty("--tone", COLOURS.at((id - 1) % COLOURS.length));
  return element;
}

function fill(element, attributes, ...children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(Boolean));
  return element;
}
