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

// It leaves alone what hasn't changed, so that text stays selected across updates.
export function fill(id, ...children) {
  const [shown, wanted] = [byId(id), element("div", ...children)];
  if (shown.innerHTML !== wanted.innerHTML) shown.replaceChildren(...wanted.childNodes);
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
  return isToday ? then.toLocaleTimeString() : then.toLocaleString();
}
