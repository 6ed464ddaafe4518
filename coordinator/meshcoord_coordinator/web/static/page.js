// Asks the coordinator again and again, and shows what it says. The job is named after the #.

import { Grid, stateOf } from "./grid.js";
import { axes, badge, byId, clock, duration, element, fill, row, withCode } from "./text.js";

const EVERY_MS = 1000, PATIENCE_MS = 10_000;
const ENDED = ["succeeded", "failed", "stopped"];

const grid = new Grid(byId("grid"));
// The job on show, which rank is wanted of it, and whether a click or a search holds that in place.
let shown = null, wanted = null, isHeld = false;

async function ask(path, query = {}) {
  const url = `${path}?${new URLSearchParams(query)}`;
  const reply = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => {
    throw new Error("can't reach the coordinator. Workers train on without it.");
  });
  const answer = await reply.json();
  if (!reply.ok) throw new Error(answer.error);
  return answer;
}

const chosenJob = () => new URLSearchParams(location.hash.slice(1)).get("job");

async function refresh() {
  try {
    const chosen = chosenJob();
    const { jobs } = await ask("api/jobs");
    // Live jobs first, and the newest first among those.
    jobs.reverse().sort((a, b) => ENDED.includes(a.phase) - ENDED.includes(b.phase));
    const name = chosen ?? jobs.find((job) => job.job === shown)?.job ?? jobs[0]?.job;
    showJobs(jobs, name);
    if (name !== shown) byId("job").hidden = true;
    const job = name === undefined ? null : await ask("_page/overview", { job: name });
    if (chosen !== chosenJob()) return;
    byId("job").hidden = !job;
    if (job) showJob(job);
    byId("trouble").hidden = true;
  } catch (error) {
    fill("trouble", ...withCode(`Not up to date: ${error.message}`));
    byId("trouble").hidden = false;
  }
}

const phaseOf = (job) => (job.looks_stuck ? badge("stalled", "running, but stuck") : badge(job.phase));

function showJobs(jobs, name) {
  byId("empty").hidden = jobs.length > 0;
  fill("jobs", ...jobs.map((job) => {
    const link = element("a", job.job, element("small", phaseOf(job)));
    link.href = `#${new URLSearchParams({ job: job.job })}`;
    if (job.job === name) link.setAttribute("aria-current", "page");
    return element("li", link);
  }));
}

function showJob(job) {
  if (job.job !== shown) [shown, wanted, isHeld] = [job.job, null, false];
  document.title = `${job.job}: ${phaseOf(job).textContent} · meshcoord`;
  fill("name", job.job);
  fill("phase", phaseOf(job));
  fill("figures", ...Object.entries(figuresOf(job)).map(([label, value]) =>
    element("div", element("dt", label), element("dd", value))));

  byId("now").hidden = !job.reason && !job.advice;
  byId("now").dataset.state = job.looks_stuck ? "stalled" : job.phase;
  fill("reason", job.reason);
  fill("advice", ...withCode(job.advice));

  byId("slow").hidden = !job.stragglers.length;
  fill("stragglers", ...job.stragglers.map((each) => element("li", each.message)));

  showMesh(job);
  fill("hosts", ...job.hosts.map((some) => row([badge(some.doing), `${some.count}`, some.names])));
  showGenerations(job);
  byId("failure").hidden = !job.verdict;
  fill("verdict", job.verdict ?? "");
}

function figuresOf({ progress, generations, ...job }) {
  const lost = generations.reduce((sum, each) => sum + (each.seconds_lost ?? 0), 0);
  const rate = progress?.steps_per_second;
  return {
    Mesh: axes(job.mesh),
    Runtime: `${job.runtime} on ${job.device}, ${job.mode}`,
    Generation: `${job.generation}`,
    "Restarts spent": job.restart_window
      ? `${job.restarts}; at most ${job.max_restarts} in ${duration(job.restart_window)}`
      : `${job.restarts} of ${job.max_restarts}`,
    ...(job.generation && { "Time lost": duration(lost) }),
    ...(job.snapshot && { Snapshot: job.snapshot.message }),
    ...(job.restored && { [`State of generation ${job.restored.generation}`]: job.restored.message }),
    ...(progress && { Step: `${progress.step}` }),
    ...(rate && { "Steps a second": `${+rate.toPrecision(3)}` }),
  };
}

function showMesh(job) {
  const counts = {};
  for (const letter of job.cells) counts[letter] = (counts[letter] ?? 0) + 1;
  const legend = Object.keys(counts).sort().map((letter) => {
    const state = stateOf(job, letter);
    return element("li", badge(state, `${counts[letter].toLocaleString("en")} ${state}`));
  });
  const outlined = job.stuck ? "what the others wait for" : "the last cause";
  if (job.blamed.length) legend.push(element("li", element("small", `red outline: ${outlined}`)));
  fill("legend", ...(job.cells ? legend : [element("li", "There is no plan yet.")]));
  byId("mesh").hidden = byId("find").hidden = !job.cells;
  grid.show(job);
  showRank();
}

function showGenerations({ generations, now, phase }) {
  const makesSteps = generations.some((each) => each.stepped);
  const bars = generations.flatMap((each, index) => {
    const before = generations[index - 1];
    const up = makesSteps ? each.stepped : each.initialized ?? each.started;
    const down = bar(before?.ending ?? "starting", before?.ended ?? each.began, up ?? each.ended ?? now);
    return up ? [down, bar("running", up, each.ended ?? now)] : [down];
  });
  const last = generations.at(-1);
  if (last?.ended && !ENDED.includes(phase)) bars.push(bar(last.ending, last.ended, now));
  byId("timeline").replaceChildren(...bars);

  const rows = generations.map((each) => row([
    `${each.generation}`,
    clock(each.began),
    each.started ? duration(Math.max(0, (each.ended ?? now) - each.started)) : "",
    badge(each.ending ?? phase),
    each.seconds_lost === null ? "" : duration(each.seconds_lost),
    `${each.steps_lost ?? ""}`,
    each.message,
  ]));
  const headings = ["#", "Began", "Ran for", "Ending", "Time lost", "Steps lost", "Cause"];
  fill("generations", row(headings, "th"), ...rows.reverse());
}

function bar(state, from, to) {
  const made = element("div"), seconds = Math.max(0, to - from);
  made.dataset.state = state;
  made.style.flexGrow = 1000 * seconds;
  made.title = `${state.replace("_", " ")}, ${duration(seconds)}`;
  return made;
}

// One question at a time, however fast the pointer moves.
let isAsking = false;

async function showRank() {
  if (isAsking) return;
  if (!wanted) {
    grid.mark(null);
    return fill("rank", element("small", "Point at a device to see its rank. Click to keep it."));
  }
  const asked = wanted;
  isAsking = true;
  const rank = await ask("_page/rank", { job: shown, ...asked }).catch((error) => error);
  isAsking = false;
  if (asked !== wanted) return showRank();
  grid.mark(rank.position ?? null);
  fill("rank", rank instanceof Error ? element("small", rank.message) : rankTable(rank));
}

function rankTable(rank) {
  const { report } = rank;
  const device = rank.devices.find((each) => axes(each.coords) === axes(rank.coords));
  const accelerator = rank.accelerators[device?.index];
  const how = (group) => (group.split ? "split" : group.eager ? "eager" : "lazy");
  const facts = [
    [`Rank ${rank.rank}`, badge(rank.state)],
    ["Coords", axes(rank.coords)],
    ["Host", [rank.host, rank.topology].filter(Boolean).join(" in ")],
    ["Device", [device?.index, accelerator?.bus_id, accelerator?.fault].filter((part) => part || part === 0).join(", ")],
    ["Process", rank.pid ? `${rank.pid}, local rank ${rank.local_rank}` : "none"],
    ["init()", report ? `${duration(report.seconds)}, ${report.backend || "no groups"}` : "not through"],
    ...(report?.groups ?? []).map((group) =>
      [`Group ${group.name}`, `${group.size} ranks, ${how(group)}, ${duration(group.seconds)}`]),
  ];
  return element("table", ...facts.map(([label, fact]) => element("tr", element("th", label), element("td", fact))));
}

function point(event) {
  const position = grid.at(event.offsetX, event.offsetY);
  if (event.type === "click") isHeld = position !== null && !(isHeld && position === wanted?.position);
  else if (isHeld) return;
  if (position === null || position === wanted?.position) return;
  wanted = { position };
  showRank();
}

byId("grid").addEventListener("pointermove", point);
byId("grid").addEventListener("click", point);
byId("find").addEventListener("input", ({ target }) => {
  isHeld = target.value.trim() !== "";
  wanted = isHeld ? { rank: target.value.trim() } : null;
  showRank();
});
addEventListener("resize", () => grid.draw());
addEventListener("hashchange", refresh);

for (;;) {
  const began = performance.now();
  if (!document.hidden || !shown) await refresh();
  // A job that is costly to ask about is asked about less often.
  await new Promise((resolve) => setTimeout(resolve, Math.min(PATIENCE_MS, EVERY_MS + 4 * (performance.now() - began))));
}
