// The page's requests to its gateway, and the key that they carry. The key lasts as long as the tab.

const TIMEOUT_MS = 5000;
const STORED = "forebay-key";

// The gateway's address as this browser reaches it, with the prefix of any proxy.
export const ROOT = new URL("..", import.meta.url);

export const secret = {
  get: () => sessionStorage.getItem(STORED),
  set: (value) => sessionStorage.setItem(STORED, value),
  forget: () => sessionStorage.removeItem(STORED),
};

class Failure extends Error {
  /** Without a `status`, the gateway itself did not answer. */
  constructor(message, status) {
    super(message);
    this.status = status;
    this.isDown = !status;
  }
}

/** GET, or POST if there is a `body`. Returns the answer's JSON, or throws a `Failure`. */
export async function ask(path, body) {
  // A header holds bytes, so a key goes as its UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(secret.get() ?? ""));
  let response, answer;
  try {
    response = await fetch(new URL(path, ROOT), {
      method: body ? "POST" : "GET",
      headers: bytes ? { "x-api-key": bytes } : {},
      body: JSON.stringify(body),
      cache: "no-store",
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    answer = await response.json();
  } catch {
    throw new Failure("the gateway does not answer");
  }
  if (response.ok) return answer;
  // An error in another shape is a proxy's, which has not reached the gateway either.
  if (!answer?.error?.code) throw new Failure("the gateway does not answer");
  throw new Failure(answer.error.message, response.status);
}
