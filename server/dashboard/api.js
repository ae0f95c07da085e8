// The REST API. A token stays in this tab's session storage.

export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export function setToken(token) {
  sessionStorage.setItem("token", token);
}

async function send(path, options = {}) {
  const token = sessionStorage.getItem("token");
  const headers = { ...options.headers, ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(`v1/${path}`, { ...options, headers });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Refusal(response.status, problem.detail ?? response.statusText);
}

export const get = async (path) => (await send(path)).json();
export const getText = async (path) => (await send(path)).text();
export const upload = async (path, body) => (await send(path, { method: "POST", body })).json();

export async function post(path, body) {
  const headers = { "Content-Type": "application/json" };
  return (await send(path, { method: "POST", headers, body: JSON.stringify(body) })).json();
}

/** Each item of a list, up to about `most`. */
export async function getAll(path, most) {
  const items = [];
  let cursor = "";
  do {
    const page = await get(`${path}?limit=1000${cursor}`);
    items.push(...page.items);
    cursor = page.next_cursor && `&cursor=${page.next_cursor}`;
  } while (cursor && items.length < most);
  return items;
}

/** Hands on a job's events until it has ended. EventSource cannot send a token, so this reads them. */
export async function follow(jobId, signal, onEvents) {
  let last = 0;
  while (!signal.aborted) {
    try {
      const response = await send(`jobs/${jobId}/events?after=${last}`, { signal });
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      let rest = "";
      for (let part; !(part = await reader.read()).done; ) {
        const blocks = (rest + part.value).split("\n\n");
        rest = blocks.pop();
        const found = blocks.map((block) => block.match(/^id: (\d+)\nevent: (\w+)\ndata: (.*)$/s));
        const events = found.filter(Boolean).map(([, id, kind, data]) => ({ id, kind, ...JSON.parse(data) }));
        last = events.at(-1)?.id ?? last;
        onEvents(events);
        if (events.some((event) => event.kind === "state" && !isActive(event))) return;
      }
    } catch (error) {
      if (error instanceof Refusal && error.status < 500) throw error;
    }
    await pause(1000);
  }
}

export const isActive = (job) => job.state === "queued" || job.state === "running";
export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
