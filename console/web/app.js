// Signing in, the frame around the pages, and the router.

import { call, chooseTenant, chosenTenant, isSignedIn, signIn, signOut } from "./api.js";
import { approvalsPage, waitingThreads } from "./approvals.js";
import { auditPage } from "./audit.js";
import { button, empty, fill, form, h, link, problem } from "./dom.js";
import { sandboxesPage } from "./sandboxes.js";
import { spendingPage } from "./spending.js";
import { threadsPage } from "./threads.js";
import { usagePage } from "./usage.js";

const PAGES = [
  { name: "threads", title: "Threads", draw: threadsPage, needsAgents: true },
  { name: "approvals", title: "Approvals", draw: approvalsPage, needsAgents: true },
  { name: "sandboxes", title: "Sandboxes", draw: sandboxesPage },
  { name: "spending", title: "Spending", draw: spendingPage, needsAgents: true },
  { name: "usage", title: "Usage", draw: usagePage, needsTenant: true },
  { name: "audit", title: "Audit log", draw: auditPage, needsTenant: true },
];
const COUNT_EVERY_MS = 3000;
const AGENTS_WAIT_MS = 5000;
const THEME = "berth.theme";

const app = document.getElementById("app");
const brand = () => h("div.brand", {}, h("img", { src: "icon.svg", alt: "" }), "Berth");
let page = new AbortController();
let knownAgents = null;

function signInPage() {
  const failure = h("div");
  const submit = ({ token }) => signIn(token).then(show, (error) => fill(failure, problem(error.message)));
  const field = h("input", { name: "token", type: "password", required: true, autocomplete: "current-password" });
  const advice = h("p.muted", {}, "You see what your token may see. An operator makes one with ", h("code", {}, "berth token create"), ".");
  document.title = "Sign in · Berth";
  fill(app, form("form.card.sign-in", submit, brand(), h("label", {}, "Token", field), failure, h("button.primary", {}, "Sign in"), advice));
  field.focus();
}

function switchTheme() {
  const isDark = (localStorage.getItem(THEME) ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light")) === "dark";
  const theme = isDark ? "light" : "dark";
  localStorage.setItem(THEME, theme);
  document.documentElement.dataset.theme = theme;
}

function approvalCount(signal) {
  const element = h("span.count");
  const update = async () => {
    const threads = document.hidden ? null : await waitingThreads().catch(() => []);
    if (threads) fill(element, threads.flatMap((thread) => thread.approvals).length || "");
    if (!signal.aborted) setTimeout(update, COUNT_EVERY_MS);
  };
  update();
  return element;
}

async function tenantChooser(me) {
  if (me.role !== "ROLE_ADMIN") return h("span.muted", {}, me.key ? `${me.key} in ${me.tenant}` : me.tenant);
  const { tenants } = await call("ListTenants", { page_size: 1000 }, { tenant: "" });
  const options = tenants.map(({ name }) => h("option", { selected: name === (chosenTenant() || me.tenant) }, name));
  const onchange = (event) => {
    chooseTenant(event.target.value);
    history.replaceState(null, "", `#/${parts()[0]}`);
    show();
  };
  return h("label.muted", {}, "Tenant", h("select", { onchange }, options));
}

const parts = () => location.hash.slice(2).split("/");

// Gives the names of the agents, or null if there is no agent service. One that has answered before is only down.
async function findAgents() {
  try {
    knownAgents = (await call("ListAgents", {}, { signal: AbortSignal.timeout(AGENTS_WAIT_MS) })).agents;
  } catch {
    // The pages that need the service say what is wrong with it.
  }
  return knownAgents;
}

async function show() {
  page.abort();
  page = new AbortController();
  const { signal } = page;
  for (const dialog of document.querySelectorAll("dialog")) dialog.remove();
  if (!isSignedIn()) return signInPage();
  try {
    const { token: me } = await call("WhoAmI", {}, { tenant: "" });
    const [chooser, agents] = await Promise.all([tenantChooser(me), findAgents()]);
    if (signal.aborted) return;
    const pages = PAGES.filter((each) => !(each.needsTenant && me.key));
    const offered = pages.filter((each) => agents || !each.needsAgents);
    const [named, ...path] = parts().map(decodeURIComponent);
    const name = named || offered[0].name;
    const links = offered.map((each) => {
      const element = link([each.title, each.name === "approvals" && approvalCount(signal)], each.name);
      if (each.name === name) element.setAttribute("aria-current", "page");
      return element;
    });
    const account = h("div.account", {}, chooser, h("div.actions", {}, button("Theme", switchTheme), button("Sign out", signOut)));
    const content = pages.find((each) => each.name === name)?.draw({ path, signal, me, agents });
    const main = h("main", {}, content ?? empty("There is no such page", "Choose one from the menu."));
    fill(app, h("div.frame", {}, h("nav", { "aria-label": "Pages" }, brand(), links, account), main));
    main.querySelector("h1")?.focus({ preventScroll: true });
    if (name !== "threads" || !path.length) scrollTo(0, 0);
  } catch (error) {
    if (!signal.aborted) fill(app, h("div.card.sign-in", {}, brand(), problem(error.message), button("Try again", show)));
  }
}

document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";
addEventListener("hashchange", show);
addEventListener("signedout", show);
show();
