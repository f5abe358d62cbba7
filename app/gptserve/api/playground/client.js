// Talks to the server. Paths are relative, so the page also works behind a proxy's prefix.

const key = () => document.getElementById("key").value;

export async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...(key() && { Authorization: `Bearer ${key()}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  if (!response.ok) {
    const problem = await response.json().catch(() => null);
    throw new Error(problem?.error?.message ?? `The server answered ${response.status}.`);
  }
  return response;
}

export async function* events(path, body, signal) {
  const reader = (await call(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The stream was cut short.");
    const lines = (held + value).split("\n");
    held = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

// The key itself stays out of the clipboard.
export function asCurl(path, body) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const authorization = key() ? ' -H "Authorization: Bearer $GPTSERVE_API_KEY"' : "";
  return `curl -N ${quoted(new URL(path, location).href)}${authorization} -d ${quoted(JSON.stringify(body))}`;
}
