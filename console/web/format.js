// Values as people read them.

// "SANDBOX_STATE_RUNNING" gives "running".
export const words = (name) => name.replace(/^(SANDBOX_STATE|THREAD_STATUS|END_KIND|ENTRY_KIND)_/, "").replaceAll("_", " ").toLowerCase();

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${Number((bytes / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const unbroken = (text) => text.replaceAll(" ", "\u00a0");
export const count = (number) => number.toLocaleString();
export const money = (amount) => amount.toLocaleString([], { minimumFractionDigits: 2, maximumFractionDigits: 4 });

// A narrow column may break this between the date and the time, and nowhere else.
export function when(time) {
  if (!time) return "";
  const part = (style) => unbroken(new Date(time).toLocaleString([], style));
  return `${part({ dateStyle: "medium" })} ${part({ timeStyle: "medium" })}`;
}

export const baseName = (path) => path.split("/").pop();
export const bytesOf = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));

const IMAGES = new Map([["png", "png"], ["jpg", "jpeg"], ["jpeg", "jpeg"], ["gif", "gif"], ["webp", "webp"], ["svg", "svg+xml"]]);

export function imageType(path) {
  const kind = IMAGES.get(path.split(".").pop().toLowerCase());
  return kind && `image/${kind}`;
}

// This avoids a blob URL, which would give an SVG this origin if it were opened by itself.
export function dataUrl(content, type) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(new Blob([content], { type }));
  });
}

export const base64Of = async (content) => (await dataUrl(content, "application/octet-stream")).split(",")[1] ?? "";
