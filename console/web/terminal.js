// A shell in a sandbox. The console's server emulates the terminal, and sends its lines.

import { call, post, readLines } from "./api.js";
import { button, fill, h, problem, toast } from "./dom.js";
import { base64Of } from "./format.js";

const KEPT_LINES = 1000;
const PALETTE = "#1b2026 #f07178 #7fd88f #e6c26a #6cb0ff #c792ea #5ccfd6 #d5dae1 #6b7785 #ff8b92 #a2f0b0 #ffdd8a #94c6ff #e0b3ff #8be9f0 #fff".split(" ");
const KEYS = { Enter: "\r", Backspace: "\x7f", Tab: "\t", Escape: "\x1b", Insert: "\x1b[2~", Delete: "\x1b[3~", PageUp: "\x1b[5~", PageDown: "\x1b[6~" };
const CURSOR_KEYS = { ArrowUp: "A", ArrowDown: "B", ArrowRight: "C", ArrowLeft: "D", Home: "H", End: "F" };

// A colour is red, green and blue, or one of xterm's 256: sixteen named ones, a cube of six levels, and greys.
function cssColour(colour) {
  if (Array.isArray(colour)) return `rgb(${colour})`;
  if (colour < 16) return PALETTE[colour];
  if (colour >= 232) return cssColour(Array(3).fill(8 + 10 * (colour - 232)));
  const level = (step) => Math.floor((colour - 16) / step) % 6;
  return cssColour([36, 6, 1].map((step) => level(step) && 55 + 40 * level(step)));
}

function span([text, foreground, background, classes]) {
  const element = h(["span", ...classes].join("."), {}, text);
  if (foreground !== null) element.style.setProperty("--ink", cssColour(foreground));
  if (background !== null) element.style.setProperty("--paper", cssColour(background));
  return element;
}

const line = (spans) => h("div", {}, spans.map(span));

// What a terminal sends for a key that is not plain text. Text arrives as input, which also serves other scripts.
function sequence({ key, ctrlKey, altKey, shiftKey, metaKey }, hasApplicationKeys) {
  // Shift-Tab leaves the terminal, so that a keyboard is not trapped in it.
  if (metaKey || (shiftKey && key === "Tab")) return null;
  if (key in CURSOR_KEYS) return `\x1b${ctrlKey ? "[1;5" : hasApplicationKeys ? "O" : "["}${CURSOR_KEYS[key]}`;
  if (key in KEYS) return KEYS[key];
  // Ctrl with Alt is AltGr, which types characters. Ctrl-V pastes.
  if (ctrlKey && !altKey && !shiftKey && /^[a-uw-z[\]\\]$/.test(key)) return String.fromCharCode(key.toUpperCase().charCodeAt(0) - 64);
  return altKey && !ctrlKey && /^[a-z.]$/.test(key) ? `\x1b${key}` : null;
}

function openTerminal(sandbox, place, signal) {
  const scrolled = h("div");
  const screen = h("div");
  const ruler = h("span.ruler", { "aria-hidden": true }, "0".repeat(100));
  let ids = null;
  let hasApplicationKeys = false;
  let unsent = "";
  let isSending = false;

  // Keys are sent by one call at a time, so that they arrive in order.
  async function type(text) {
    unsent += text;
    if (isSending || !ids) return;
    isSending = true;
    while (unsent) {
      const keys = unsent;
      unsent = "";
      await call("WriteStdin", { sandbox, process_id: ids.process_id, data: await base64Of(keys), append: true }).catch((error) => toast(error.message));
    }
    isSending = false;
  }

  const onkeydown = (event) => {
    const keys = !event.isComposing && sequence(event, hasApplicationKeys);
    if (!keys) return;
    event.preventDefault();
    type(keys);
  };
  const oninput = (event) => {
    if (event.isComposing) return;
    type(keyboard.value.replaceAll("\n", "\r"));
    keyboard.value = "";
  };
  const keyboard = h("textarea.keyboard", { "aria-label": "Terminal input", autocapitalize: "off", spellcheck: "false", onkeydown, oninput, oncompositionend: oninput });
  const onclick = () => getSelection().isCollapsed && keyboard.focus({ preventScroll: true });
  const view = h("div.terminal", { role: "log", "aria-label": "Terminal", onclick }, scrolled, screen);
  fill(place, h("div.terminal-frame", {}, view, ruler, keyboard));
  keyboard.focus({ preventScroll: true });

  const size = () => {
    const { width, height } = ruler.getBoundingClientRect();
    return { rows: Math.floor(view.clientHeight / height), columns: Math.floor((100 * view.clientWidth) / width) };
  };
  const onFrame = (frame) => {
    if (frame.process_id) {
      ids = frame;
      type("");
      return;
    }
    const wasAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
    hasApplicationKeys = frame.application_keys;
    scrolled.append(...frame.scrolled.map(line));
    while (scrolled.childElementCount > KEPT_LINES) scrolled.firstChild.remove();
    fill(screen, frame.screen.map(line));
    if (wasAtEnd) view.scrollTop = view.scrollHeight;
  };
  const resize = () => ids && post("terminal/size", [ids.terminal_id, size()]).catch(() => {});
  addEventListener("resize", resize, { signal });
  const onEnd = (note) => {
    ids = null;
    keyboard.disabled = true;
    place.append(h("div.row", {}, note, button("New shell", () => openTerminal(sandbox, place, signal))));
  };
  readLines("terminal", [sandbox.key, size()], signal, onFrame).then(
    () => onEnd(h("span.muted", {}, "The shell has ended.")),
    (error) => onEnd(problem(error.message)),
  );
}

// It takes a press, so that a link from elsewhere cannot start a shell.
export function terminalTab(sandbox, _, signal) {
  const place = h("div.stack");
  const note = h("span.muted", {}, "It wakes the sandbox, and ends when you leave this tab.");
  return fill(place, h("div.row", {}, button("Open a shell", () => openTerminal(sandbox, place, signal), "primary"), note));
}
