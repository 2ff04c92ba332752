// Calls to the console's gateway.

const PROOF = "berth.proof";
const TENANT = "berth.tenant";
const PAUSE_MS = 1000;

export class Failure extends Error {
  constructor({ reason, message }) {
    super(message);
    this.reason = reason;
  }
}

export const isSignedIn = () => localStorage.getItem(PROOF) !== null;
export const chosenTenant = () => sessionStorage.getItem(TENANT) ?? "";
export const chooseTenant = (name) => sessionStorage.setItem(TENANT, name);

// `crypto.randomUUID` needs TLS or localhost.
export const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

async function send(method, url, body, { signal, tenant = chosenTenant() } = {}) {
  const headers = { "x-berth-proof": localStorage.getItem(PROOF) ?? "none", "x-berth-tenant": tenant, "content-type": "application/json" };
  const response = await fetch(url, { method, body, headers, signal }).catch((error) => {
    throw signal?.aborted ? error : new Failure({ reason: "unavailable", message: "the console does not answer" });
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({ error: { message: `the console answered ${response.status}` } }));
  if (error.reason === "unauthenticated" && isSignedIn()) forget();
  throw new Failure(error);
}

function forget() {
  localStorage.removeItem(PROOF);
  sessionStorage.removeItem(TENANT);
  dispatchEvent(new Event("signedout"));
}

export async function signIn(token) {
  const response = await send("POST", "session", JSON.stringify({ token }));
  localStorage.setItem(PROOF, (await response.json()).proof);
}

export const signOut = () => send("DELETE", "session").finally(forget);

export async function post(url, request, options = {}) {
  return (await send("POST", url, JSON.stringify(request), options)).json();
}

export const call = (method, request = {}, options = {}) => post(`api/${method}`, request, options);

// Gives `onReply` each line of a response, until that ends or is cut.
export async function readLines(url, request, signal, onReply) {
  const response = await send("POST", url, JSON.stringify(request), { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    rest += piece.value;
    // One reply can come in thousands of pieces, and splitting after each would take quadratic time.
    if (!piece.value.includes("\n")) continue;
    const lines = rest.split("\n");
    rest = lines.pop();
    for (const reply of lines.map((line) => JSON.parse(line))) {
      if (reply.error) throw new Failure(reply.error);
      onReply(reply);
    }
  }
}

// Gives `onReply` each reply. If the connection drops, `request` is called again to ask for the rest.
export async function stream(method, request, signal, onReply) {
  while (!signal.aborted) {
    try {
      return await readLines(`api/${method}`, request(), signal, onReply);
    } catch (error) {
      if (error instanceof Failure && error.reason !== "unavailable") throw error;
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
  }
}

const fileUrl = (key, path) => `file?${new URLSearchParams({ key, path })}`;

export const download = async (key, path) => (await send("GET", fileUrl(key, path))).blob();
export const upload = (key, path, file) => send("PUT", fileUrl(key, path), file);
