// How tokens and numbers are written.

export const visible = (token) => token.replaceAll("\n", "↵").replaceAll("\t", "⇥").replaceAll(" ", "·");
export const percent = (share) => `${(100 * share).toFixed(1)}%`;
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const clamp = (value, least, most) => Math.max(least, Math.min(value, most));
