// Asks the coordinator again and again, and shows what it says.

import { showHistory } from "./history.js";
import { showMesh } from "./mesh.js";
import { linkTo, pin, place, recallPlace } from "./place.js";
import { ask, PATIENCE_MS } from "./requests.js";
import { axes, badge, byId, clock, duration, element, fill, link, row, withCode } from "./text.js";

const EVERY_MS = 1000, LABEL_WIDTH = 17;

// The latest run of each job, the earlier ones while there is a filter, and the run on show.
let jobs = [], replaced = [], shown = null;

async function refresh() {
  const { hash } = location, wanted = place();
  try {
    // Live jobs first, and the newest first among those.
    jobs = (await ask("api/jobs")).jobs.reverse().sort((a, b) => !!a.ended - !!b.ended);
    replaced = byId("filter").value.trim() ? (await ask("_page/replaced")).jobs.reverse() : [];
    byId("empty").hidden = jobs.length > 0;
    showJobs();
    const name = wanted.run ?? wanted.job ?? jobs[0]?.run_id;
    const listed = jobs.find((job) => job.run_id === name);
    if (document.hidden && listed) {
      showTitle(listed); // It is all that can be seen of a hidden tab.
    } else if (name !== undefined) {
      const job = await ask("_page/overview", { job: name });
      if (hash !== location.hash) return;
      pin(job);
      showJob(job);
    }
    byId("trouble").hidden = true;
  } catch (error) {
    if (hash === location.hash) showTrouble(error, wanted);
  }
}

function showTrouble(error, wanted) {
  if (error.status === 401) return location.reload();
  const isGone = error.status === 404, name = wanted.job ?? shown?.job;
  if (isGone || wanted.run !== shown?.run_id) byId("job").hidden = true;
  document.title = `${name ? `${name}: ` : ""}${isGone ? "not found" : "out of contact"} · meshcoord`;
  if (isGone && wanted.run) {
    fill("trouble", `The coordinator doesn't have run ${wanted.run}. `, link(linkTo(name ?? ""), "Show the job's latest run"));
  } else {
    fill("trouble", ...withCode(isGone ? error.message : `Not up to date: ${error.message}`));
  }
  byId("trouble").hidden = false;
}

const phaseOf = (job) => (job.looks_stuck ? badge("stalled", "running, but stuck") : badge(job.phase));

function showTitle(job) {
  document.title = `${job.job}: ${phaseOf(job).textContent} · meshcoord`;
}

function showJobs() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const fits = (job) => words.every((word) => `${job.job} ${phaseOf(job).textContent}`.toLowerCase().includes(word));
  fill("jobs", ...[...jobs, ...(byId("filter").value.trim() ? replaced : [])].filter(fits).map((job) => {
    const when = job.ended ? ` at ${clock(job.ended)}` : job.began ? `, began ${clock(job.began)}` : "";
    const made = link(linkTo(job.job, job.run_id), job.job, element("small", phaseOf(job), when));
    if (job.run_id === shown?.run_id) made.setAttribute("aria-current", "page");
    return element("li", made);
  }));
}

function showJob(job) {
  const isNew = job.run_id !== shown?.run_id;
  shown = job;
  byId("job").hidden = false;
  if (isNew) {
    getSelection().removeAllRanges();
    scrollTo(0, 0);
    showJobs();
  }
  showTitle(job);
  fill("name", job.job);
  fill("phase", phaseOf(job));
  fill("runs", ...otherRuns(job));
  fill("figures", ...Object.entries(figuresOf(job)).map(([label, value]) =>
    element("div", element("dt", label), element("dd", value))));

  byId("now").hidden = !job.reason && !job.advice;
  byId("now").dataset.state = job.looks_stuck ? "stalled" : job.phase;
  fill("reason", job.reason);
  fill("advice", ...withCode(job.advice));

  byId("non-finite").hidden = !job.non_finite;
  fill("non-finite", job.non_finite?.message ?? "");

  byId("slow").hidden = !job.stragglers.length;
  fill("stragglers", ...job.stragglers.map((each) => element("li", each.message)));

  showMesh(job);
  fill("hosts", ...job.hosts.map((some) => row([badge(some.doing), `${some.count}`, some.names])));
  fill("host-events", ...job.host_events.toReversed().map((each) => row([clock(each.time), badge(each.kind), each.message])));
  byId("failure").hidden = !job.verdict;
  fill("verdict", ...verdictLines(job.verdict ?? ""));
  showHistory(job);
}

// The column of labels is set apart, so that a narrow screen can do without it.
const verdictLines = (text) => text.split("\n").flatMap((line, index) => {
  const label = index ? line.slice(0, LABEL_WIDTH) : "";
  return [element(label.trim() ? "b" : "i", label), `${line.slice(label.length)}\n`];
});

function otherRuns(job) {
  const latest = jobs.find((each) => each.job === job.job);
  if (latest && latest.run_id !== job.run_id) {
    return ["A later run has taken this name. ", link(linkTo(job.job, latest.run_id), "Show the latest run")];
  }
  return job.earlier_runs.length ? [link(linkTo(job.job, job.earlier_runs[0]), "The run before this one")] : [];
}

function figuresOf({ progress, lost, ...job }) {
  const rate = progress?.steps_per_second, hasLost = job.generation > 0 || lost.seconds > 0;
  return {
    Mesh: job.mesh_is_unknown ? `unknown (planned as ${axes(job.mesh)})` : axes(job.mesh),
    Runtime: `${job.runtime} on ${job.device}, ${job.mode}`,
    Generation: `${job.generation}`,
    "Restarts spent": job.restart_window
      ? `${job.restarts}; at most ${job.max_restarts} in ${duration(job.restart_window)}`
      : `${job.restarts} of ${job.max_restarts}`,
    ...(progress && { Step: `${progress.step}` }),
    ...(rate && { "Steps a second": `${+rate.toPrecision(3)}` }),
    ...(progress && !rate && !job.ended && { "Last step": `${duration(progress.seconds_ago)} ago` }),
    ...(hasLost && { "Time lost": lost.text.seconds, "Steps lost": lost.text.steps, Goodput: lost.text.goodput }),
    ...(job.snapshot && { Snapshot: job.snapshot.message }),
    ...(job.restored && { [`State of generation ${job.restored.generation}`]: job.restored.message }),
  };
}

byId("filter").addEventListener("input", showJobs);
addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", refresh);
recallPlace();

for (;;) {
  const began = performance.now();
  await refresh();
  // A job that is costly to ask about is asked about less often.
  await new Promise((resolve) => setTimeout(resolve, Math.min(PATIENCE_MS, EVERY_MS + 4 * (performance.now() - began))));
}
