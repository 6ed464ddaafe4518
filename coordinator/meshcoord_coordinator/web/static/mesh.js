// The mesh's section: its colours and legend, and the rank that is pointed at.

import { Grid } from "./grid.js";
import { ask, keepToken } from "./requests.js";
import { axes, badge, byId, clock, duration, element, fill, withCode } from "./text.js";

const grid = new Grid(byId("grid"));
// The job on show, the rank that a click or a search has chosen, and the one under the pointer.
let job = null, chosen = null, pointed = null;
// The rank on show, what was last asked of its worker, and whether the viewer has chosen the colours.
let shownRank = null, action = null, hasChosenView = false;

export function showMesh(latest) {
  if (latest.run_id !== job?.run_id) {
    [chosen, pointed, hasChosenView, byId("find").value, byId("generation").value] = [null, null, false, "", ""];
    byId("output").hidden = byId("unlock").hidden = true;
  }
  job = latest;
  if (!hasChosenView || !job.heat) {
    byId("view").value = job.heat && job.stragglers.length && !job.looks_stuck && job.phase === "running" ? "speed" : "state";
  }
  byId("view").hidden = !job.heat;
  const { cells, kinds } = byId("view").value === "speed" ? bySpeed(job) : byState(job);

  const counts = {};
  for (const letter of cells) counts[letter] = (counts[letter] ?? 0) + 1;
  const kindOf = (letter) => kinds[letter.charCodeAt(0) - "a".charCodeAt(0)];
  const legend = Object.keys(counts).sort().map((letter) =>
    element("li", badge(kindOf(letter).state, `${counts[letter].toLocaleString("en")} ${kindOf(letter).label}`)));
  if (job.blamed.length) legend.push(element("li", element("small", "outlined: the last cause")));
  fill("legend", ...(cells ? legend : [element("li", "There is no plan yet.")]));
  byId("mesh").hidden = byId("find").hidden = !cells;
  grid.show({ cells, mesh: job.mesh, blamed: job.blamed, stateOf: (letter) => kindOf(letter).state });
  const numbers = job.generations.filter((each) => each.planned).map((each) => each.generation).reverse();
  const option = (number) => new Option(`of generation ${number}`, number);
  const before = byId("generation").value;
  fill("generation", new Option("of the latest", ""), ...numbers.map(option));
  byId("generation").value = before;
  byId("generation").hidden = numbers.length < 2;
  showRank();
}

// The buttons are for this one. A rank that the pointer only crosses on its way to them has none.
const kept = () => chosen ?? (job.stuck?.ranks.length ? { rank: job.stuck.ranks[0] } : null);
const wanted = () => pointed ?? kept();

const byState = ({ cells, states }) => ({ cells, kinds: states.map((state) => ({ state, label: state })) });

function bySpeed({ heat, slower_by }) {
  const label = (share) => (share ? `over ${Math.round(100 * share)}% slower` : "at the usual speed");
  const measured = slower_by.map((share, level) => ({ state: `heat${level}`, label: label(share) }));
  return { cells: heat, kinds: [{ state: "unknown", label: "not measured" }, ...measured] };
}

// One question at a time, however fast the pointer moves.
let isAsking = false;

async function showRank() {
  if (isAsking) return;
  if (!wanted()) {
    grid.mark(null);
    byId("actions").hidden = true;
    return fill("rank", element("small", "Point at a device to see its rank. Click to keep it."));
  }
  const asked = wanted();
  isAsking = true;
  const rank = await ask("_page/rank", { job: job.run_id, ...asked }).catch((error) => error);
  isAsking = false;
  if (JSON.stringify(asked) !== JSON.stringify(wanted())) return showRank();
  grid.mark(rank.position ?? null);
  shownRank = rank.rank;
  byId("actions").hidden = rank instanceof Error || pointed !== null;
  const hint = element("small", pointed ? "Click for its stack, profile and log." : "");
  fill("rank", ...(rank instanceof Error ? [element("small", rank.message)] : [rankTable(rank), hint]));
}

function rankTable(rank) {
  const { report } = rank;
  const device = rank.devices.find((each) => axes(each.coords) === axes(rank.coords));
  const accelerator = rank.accelerators[device?.index];
  const how = (group) => (group.split ? "split" : group.eager ? "eager" : "lazy");
  const isToCome = ["waiting", "starting"].includes(rank.state);
  const facts = [
    [`Rank ${rank.rank}`, badge(rank.state)],
    ...(rank.stuck ? [["Stall", rank.stuck]] : []),
    ...(rank.ratio ? [["Own work", `${rank.ratio.toFixed(2)} times its peers'`]] : []),
    ["Coords", job.mesh_is_unknown ? "unknown" : axes(rank.coords)],
    ["Host", [rank.host, rank.topology].filter(Boolean).join(" in ")],
    ["Device", [device?.index, accelerator?.bus_id, accelerator?.fault].filter((part) => part || part === 0).join(", ")],
    ["Process", rank.pid ? `${rank.pid}, local rank ${rank.local_rank}` : isToCome ? "not started" : "unknown"],
    ["init()", report ? `${duration(report.seconds)}, ${report.backend || "no groups"}`
      : rank.called_init ? "not through" : rank.pid || isToCome ? "not called" : "unknown"],
    ...(report?.groups ?? []).map((group) =>
      [`Group ${group.name}`, `${group.size} ranks, ${how(group)}, ${duration(group.seconds)}`]),
  ];
  return element("table", ...facts.map(([label, fact]) => element("tr", element("th", label), element("td", fact))));
}

async function showOutput(asked) {
  action = asked;
  const show = (...parts) => fill("output", ...parts);
  const isFile = asked.what === "profile";
  show(isFile ? "waiting for its next steps..." : "asking its host...");
  byId("output").hidden = false;
  const query = { job: job.run_id, rank: asked.rank, generation: byId("generation").value };
  const answer = await ask(`_page/${asked.what}`, query, isFile).catch((error) => error);
  if (asked !== action) return;
  byId("unlock").hidden = answer.status !== 403;
  if (answer.status === 403) byId("token").focus();
  if (answer instanceof Blob) {
    const download = `${job.job}-rank${asked.rank}.json.gz`;
    const link = Object.assign(element("a", download), { download, href: URL.createObjectURL(answer) });
    return show("Save ", link, ", and open it in Perfetto or chrome://tracing.");
  }
  const heading = `The ${asked.what} of rank ${asked.rank}, in generation ${answer.generation} at ${clock(job.now)}\n`;
  show(...(answer instanceof Error ? withCode(answer.message) : [element("small", heading), answer.text || "It has printed nothing."]));
  byId("output").scrollTop = byId("output").scrollHeight;
}

const positionAt = (event) => grid.at(event.offsetX, event.offsetY);

function point(position) {
  if (position === chosen?.position) position = null;
  if (position === (pointed?.position ?? null)) return;
  pointed = position === null ? null : { position };
  showRank();
}

byId("grid").addEventListener("pointermove", (event) => point(positionAt(event)));
byId("grid").addEventListener("pointerleave", () => point(null));
byId("grid").addEventListener("click", (event) => {
  const position = positionAt(event);
  [chosen, pointed] = [position === null || position === chosen?.position ? null : { position }, null];
  showRank();
});
byId("find").addEventListener("input", ({ target }) => {
  [chosen, pointed] = [target.value.trim() ? { rank: target.value.trim() } : null, null];
  showRank();
});
byId("generation").addEventListener("change", () => showOutput({ what: "log", rank: shownRank }));
byId("view").addEventListener("change", () => {
  hasChosenView = true;
  showMesh(job);
});
byId("actions").addEventListener("click", ({ target }) => {
  if (target.matches("button")) showOutput({ what: target.value, rank: shownRank });
});
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  try {
    keepToken(byId("token").value.trim());
    showOutput({ ...action });
  } catch (error) {
    fill("output", ...withCode(error.message));
  }
  byId("token").value = "";
});
addEventListener("resize", () => grid.draw());
