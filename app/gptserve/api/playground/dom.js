// Finds and makes elements. Text is only ever set as text, since users and models write it.

export const $ = (id) => document.getElementById(id);

export function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

// A button that is really disabled would drop the keyboard's focus, so this one only looks and reads so.
export function setAvailable(button, available) {
  button.setAttribute("aria-disabled", !available);
}

// Says something to a screen reader alone.
export function announce(text) {
  $("announcer").textContent = text;
}
