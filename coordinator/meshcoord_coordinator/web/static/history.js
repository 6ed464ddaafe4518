// A job's generations: steps over time, a bar of running and lost time, and a table.

import { badge, byId, clock, duration, element, fill, row } from "./text.js";

const HEIGHT = 150, TOP = 22, BOTTOM = 18, DIGIT_WIDTH = 7;

export function showHistory(job) {
  showSteps(job);
  showBars(job);
  const labelled = (label, text) => {
    const made = element("span", text);
    if (text) made.dataset.label = label;
    return made;
  };
  const rows = job.generations.map((each) => row([
    `${each.generation}`,
    clock(each.began),
    labelled("ran for", each.started ? duration(Math.max(0, (each.ended ?? job.now) - each.started)) : ""),
    badge(each.ending ?? (job.looks_stuck ? "stuck" : job.phase)),
    labelled("time lost", each.seconds_lost === null ? "" : duration(each.seconds_lost)),
    labelled("steps lost", `${each.steps_lost_is_estimate ? "about " : ""}${each.steps_lost ?? ""}`),
    each.message,
  ]));
  const headings = ["#", "Began", "Ran for", "Ending", "Time lost", "Steps lost", "Cause"];
  fill("generations", row(headings, "th"), ...rows.reverse());
}

function showSteps({ steps, generations, progress, now, ended }) {
  const chart = byId("steps");
  chart.toggleAttribute("hidden", !steps.length);
  if (!steps.length) return;
  const numbers = steps.flat().map(([, step]) => step);
  const [least, most] = [Math.min(...numbers), Math.max(...numbers)];
  const from = generations[0].began, to = Math.max(ended ?? now, steps.at(-1).at(-1)[0]);
  const width = chart.clientWidth;
  const left = DIGIT_WIDTH * (Math.max(`${least}`.length, `${most}`.length) + 1);
  const x = (time) => left + ((width - left - 2) * (time - from)) / (to - from || 1);
  const y = (step) => HEIGHT - BOTTOM - ((HEIGHT - TOP - BOTTOM) * (step - least)) / (most - least || 1);

  const restarts = generations.filter((each) => each.ended && each.ended !== ended).map((each) =>
    shape("line", { x1: x(each.ended), x2: x(each.ended), y1: TOP, y2: HEIGHT - BOTTOM, "data-state": each.ending },
      shape("title", {}, `generation ${each.generation}: ${each.message}`)));
  const lines = steps.map((line) => shape("polyline", { points: line.map(([time, step]) => [x(time), y(step)]).join(" ") }));
  const counted = progress?.inferred ? ", as we count them" : "";
  const scale = [...new Set([least, Math.round((least + most) / 2), most])].flatMap((step) => [
    shape("path", { d: `M ${left} ${y(step)} H ${width}` }),
    shape("text", { x: left - 4, y: y(step) + 4, "text-anchor": "end" }, `${step}`),
  ]);
  fill("steps", ...scale, ...restarts, ...lines,
    shape("text", { x: 0, y: 11 }, `steps${counted}`),
    shape("text", { x: left, y: HEIGHT - 3 }, clock(from)),
    shape("text", { x: width, y: HEIGHT - 3, "text-anchor": "end" }, clock(to)));
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function showBars({ generations, now, ended, looks_stuck, stuck, progress }) {
  const sign = ["stepped", "initialized"].find((key) => generations.some((each) => each[key])) ?? "started";
  const moved = now - (looks_stuck ? stuck?.seconds ?? progress.seconds_ago : 0);
  const bars = generations.flatMap((each, index) => {
    const before = generations[index - 1], up = each[sign];
    const down = bar(before?.ending ?? "starting", before?.ended ?? each.began, up ?? each.ended ?? now);
    return up ? [down, bar("running", up, each.ended ?? moved)] : [down];
  });
  const last = generations.at(-1);
  if (last?.seconds_lost) bars.push(bar(last.ending === "stopped" ? "stuck" : last.ending, last.ended, ended ?? now));
  if (looks_stuck && last[sign]) bars.push(bar("stuck", moved, now));
  byId("timeline").replaceChildren(...bars);
  const states = new Set(bars.map((each) => each.dataset.state));
  const label = (state) => (["running", "starting", "stuck"].includes(state) ? state : `down: ${state.replace("_", " ")}`);
  fill("timeline-legend", ...[...states].map((state) => element("li", badge(state, label(state)))));
}

function bar(state, from, to) {
  const made = element("div"), seconds = Math.max(0, to - from);
  made.dataset.state = state;
  made.style.flexGrow = 1000 * seconds;
  made.title = `${state.replace("_", " ")}, ${duration(seconds)}`;
  return made;
}
