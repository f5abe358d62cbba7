// The tab's session storage. A browser may have it switched off or full, and the page works without it.

// Servers behind one proxy share an origin, so the name includes this server's prefix.
const fullName = (name) => `gptserve:${new URL(".", location).pathname}:${name}`;

export function load(name) {
  try {
    return JSON.parse(sessionStorage.getItem(fullName(name)));
  } catch {
    return null;
  }
}

// Returns whether the value was stored.
export function save(name, value, replacer) {
  try {
    sessionStorage.setItem(fullName(name), JSON.stringify(value, replacer));
    return true;
  } catch {
    return false;
  }
}
