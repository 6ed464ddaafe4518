// Signs in with the link or the token, and then opens the job that the address names.

import { ask, keepToken } from "./requests.js";
import { rememberPlace } from "./place.js";
import { byId, fill } from "./text.js";

rememberPlace();

function refuse(why) {
  fill("trouble", why);
  byId("trouble").hidden = false;
}

if (new URLSearchParams(location.search).has("key")) {
  refuse("That link is cut short, or isn't this coordinator's. It changes when the token does.");
}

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
    refuse(error.status === 401 ? "That is not this coordinator's link or token." : error.message);
  });
});
