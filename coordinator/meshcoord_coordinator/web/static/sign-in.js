// Signs in with the link or the token, and then opens the job that the address names.

import { ask, keepToken } from "./requests.js";
import { rememberPlace } from "./place.js";
import { byId, fill } from "./text.js";

rememberPlace();

async function signIn(secret) {
  const key = secret.match(/[?&]key=(\w+)/)?.[1];
  keepToken(key ? "" : secret);
  if (key) await fetch(`./?key=${key}`);
  // A follower knows the key too, and then has only its 503 to give.
  await ask(key ? "api/jobs" : "_page/sign-in").catch((error) => {
    if (error.status !== 503) throw error;
  });
  location.replace(`./${location.hash}`);
  if (!location.search) location.reload();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(byId("secret").value.trim()).catch((error) => {
    keepToken("");
    fill("trouble", error.status === 401 ? "That is not this coordinator's link or token." : error.message);
    byId("trouble").hidden = false;
  });
});
