// Questions to the coordinator, or to whatever proxy stands before it.

export const PATIENCE_MS = 10_000;

// It is kept for this tab alone. No token has other characters, and no header could carry them.
export function keepToken(token) {
  if (token && !isSecureContext) {
    throw new Error("The token would cross the network in clear. Open this page over TLS or an SSH tunnel, or use the `coordinator` command.");
  }
  sessionStorage.setItem("token", token.replace(/[^ -~]/g, "?"));
}

// An error has the `status` of the reply, if there was one.
// A file is made for the asking, which takes as long as it takes.
export async function ask(path, query = {}, isFile = false) {
  const token = sessionStorage.getItem("token");
  const reply = await fetch(`${path}?${new URLSearchParams(query)}`, {
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    ...(isFile ? { method: "POST" } : { signal: AbortSignal.timeout(PATIENCE_MS) }),
  }).catch(() => null);
  const answer = await reply?.[isFile && reply.ok ? "blob" : "json"]().catch(() => null);
  if (answer && reply.ok) return answer;
  const proxy = reply ? `: something between us answered with HTTP ${reply.status}` : "";
  const isOurs = typeof answer?.error === "string";
  const message = isOurs ? answer.error : `can't reach the coordinator${proxy}. Workers train on without it.`;
  throw Object.assign(new Error(message), { status: isOurs ? reply.status : undefined });
}
