// The API. Addresses are relative, so that the page works wherever the server is mounted.

const LONGEST_SILENCE_MS = 45_000; // three heartbeats

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

class Client {
  constructor(token) {
    this.token = token;
  }

  async request(method, path, { body, headers, signal } = {}) {
    const options = { method, signal, body: body && JSON.stringify(body) };
    options.headers = { authorization: `Bearer ${this.token}`, "content-type": "application/json", ...headers };
    const response = await fetch(`v1${path}`, options).catch(() => {
      throw new Refusal(0, "The server cannot be reached.");
    });
    if (response.ok) return response;
    const answer = await response.json().catch(() => ({}));
    throw new Refusal(response.status, answer.error?.message ?? `The server answered ${response.status}.`);
  }

  async call(method, path, body) {
    const response = await this.request(method, path, { body });
    return response.status === 204 ? null : response.json();
  }

  async dataUrl(path) {
    const reader = new FileReader();
    reader.readAsDataURL(await (await this.request("GET", path)).blob());
    await new Promise((resolve) => reader.addEventListener("loadend", resolve));
    return reader.result;
  }

  /** Gives an empty list once it is connected, and then lists of events. EventSource cannot send a token. */
  async *events(path, lastId, signal) {
    const silence = new AbortController();
    const headers = lastId ? { "last-event-id": lastId } : {};
    const response = await this.request("GET", path, { headers, signal: AbortSignal.any([signal, silence.signal]) });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    yield [];
    for (let unfinished = ""; ; ) {
      const timer = setTimeout(() => silence.abort(), LONGEST_SILENCE_MS);
      const { done, value } = await reader.read().finally(() => clearTimeout(timer));
      if (done) return;
      const lines = (unfinished + value).split("\n");
      unfinished = lines.pop();
      yield lines.filter((line) => line.startsWith("data: ")).map((line) => JSON.parse(line.slice(6)));
    }
  }
}
