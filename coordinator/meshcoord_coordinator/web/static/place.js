// What is on show, as the address has it after the #: a job's name, and the id of one of its runs.

const KEY = "place", KEPT_MS = 600_000;

export const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export const linkTo = (job, run) => `#${new URLSearchParams(run ? { job, run } : { job })}`;

// So that the address shows this very run to whoever gets it, whatever starts later.
export const pin = (job) => history.replaceState(null, "", linkTo(job.job, job.run_id));

// The link that signs in names no job, and may be opened in another tab.
export function rememberPlace() {
  if (location.hash) localStorage.setItem(KEY, JSON.stringify([location.hash, Date.now()]));
}

export function recallPlace() {
  const [hash, since] = JSON.parse(localStorage.getItem(KEY)) ?? [];
  localStorage.removeItem(KEY);
  if (!location.hash && Date.now() - since < KEPT_MS) history.replaceState(null, "", hash);
}
