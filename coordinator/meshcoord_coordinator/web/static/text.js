// Elements and words. Whatever comes from a job goes in as a text node, and so is never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

export function badge(state, label = state.replace("_", " ")) {
  const made = element("span", label);
  made.className = "state";
  made.dataset.state = state;
  return made;
}

export const row = (cells, tag = "td") => element("tr", ...cells.map((cell) => element(tag, cell)));

export function link(href, ...children) {
  const made = element("a", ...children);
  made.href = href;
  return made;
}

export const fill = (id, ...children) => update(byId(id), element("div", ...children));

// Change only what differs, so that text which stays true stays selected.
function update(shown, wanted) {
  const [before, after] = [[...shown.childNodes], [...wanted.childNodes]];
  for (const node of before.slice(after.length)) node.remove();
  after.forEach((node, index) => {
    const old = before[index];
    if (!old) shown.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old.childNodes.length && old.cloneNode().isEqualNode(node.cloneNode())) update(old, node);
    else old.replaceWith(node);
  });
}

// The parts of a message that are in backticks are commands.
export const withCode = (text) =>
  text.split("`").map((part, index) => (index % 2 ? element("code", part) : part));

export const axes = (values) =>
  Object.entries(values).map(([axis, value]) => `${axis}=${value}`).join(",");

export function duration(seconds) {
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 2 : 0)} s`;
  return seconds < 6000 ? `${(seconds / 60).toFixed(0)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function clock(time) {
  const then = new Date(1000 * time);
  const isToday = then.toDateString() === new Date().toDateString();
  return isToday ? then.toLocaleTimeString() : then.toLocaleString([], { dateStyle: "short", timeStyle: "short" });
}
