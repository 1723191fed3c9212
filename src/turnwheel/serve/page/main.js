// The page: signing in, the list of sessions, and the composer. The address's fragment names the open session.

const LIST_EVERY_MS = 3000;
const LIST_STEP = 100;
const LONGEST_LIST = 1000;
const TOKEN_KEY = `turnwheel token ${location.pathname}`;

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));
const inFragment = (name) => new URLSearchParams(location.hash.slice(1)).get(name);
const fragmentOf = (id) => `#${new URLSearchParams({ session: id })}`;

let client, identity, conversation;
let [listed, listLimit, listedAs, shownState] = [[], LIST_STEP, "", null];
let staysAtEnd = true;

// Signing in

async function signIn(token) {
  try {
    if (!/^[!-~]+$/.test(token)) throw new Error("A token has no spaces, and only ASCII characters.");
    identity = await new Client(token).call("GET", "/me");
  } catch (error) {
    return signOut(error.message);
  }
  client = new Client(token);
  sessionStorage.setItem(TOKEN_KEY, token);
  document.title = ui.agent.textContent = visible(identity.agent);
  ui.caller.textContent = visible(identity.caller);
  [ui["sign-in"].hidden, ui.app.hidden, ui.token.value] = [true, false, ""];
  openSession(inFragment("session"));
  await refreshList();
}

function signOut(reason = "") {
  [client, listed] = [null, []];
  sessionStorage.removeItem(TOKEN_KEY);
  openSession(null);
  [ui["sign-in"].hidden, ui.app.hidden, ui["sign-in-problem"].textContent] = [false, true, reason];
  ui.token.focus();
}

function report(error) {
  if (error.status === 401) signOut(error.message);
  else ui.problem.textContent = visible(error.message);
}

async function attempt(work) {
  ui.problem.textContent = "";
  await work().catch(report);
  draw();
}

// The list

async function refreshList() {
  const asked = client;
  const page = await asked?.call("GET", `/sessions?limit=${listLimit}`).catch((error) => {
    if (error.status === 401) report(error);
  });
  if (!page || asked !== client) return;
  listed = page.sessions;
  ui.more.hidden = page.total <= listLimit || listLimit >= LONGEST_LIST;
  draw();
}

function drawList() {
  const now = JSON.stringify([listed, conversation?.id]);
  if (now === listedAs) return; // building it again would take the keyboard's focus away
  listedAs = now;
  ui.sessions.replaceChildren(...listed.map((each) => el("li", linkTo(each))));
}

function linkTo(session) {
  const when = new Date(1000 * session.updated_at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const facts = el("small", joined(identity.admin && oneLine(session.owner), session.branch && oneLine(session.branch), when));
  const state = session.state !== "idle" && el(`span.state.${session.state}`, session.state);
  const link = el("a", el("b", oneLine(session.title) || "Untitled"), state, facts);
  return Object.assign(link, { href: fragmentOf(session.id), ariaCurrent: session.id === conversation?.id ? "page" : null });
}

// The open session

function openSession(id) {
  conversation?.close();
  ui.timeline.replaceChildren();
  conversation = id ? new Conversation(client, id, ui.timeline, { changed: draw, report, attempt }) : null;
  conversation?.follow();
  [staysAtEnd, ui.problem.textContent] = [true, ""];
  draw();
  ui.text.focus();
}

function goTo(id) {
  history.pushState(null, "", id ? fragmentOf(id) : location.pathname);
  openSession(id);
  refreshList();
}

function draw() {
  const state = conversation && (conversation.connected ? conversation.state : "reconnecting");
  const running = conversation?.state === "running";
  const session = listed.find((each) => each.id === conversation?.id);
  ui.title.textContent = visible(conversation ? session?.title || conversation.id : "New session");
  ui.state.textContent = state?.replace("_", " ") ?? "";
  ui.state.className = `state ${state}`;
  ui.empty.hidden = Boolean(conversation?.view.seq);
  ui.fork.hidden = ui.delete.hidden = !conversation;
  ui.steer.hidden = !running;
  ui.cancel.hidden = !conversation?.unfinished;
  ui.retry.hidden = !conversation?.worthRetrying;
  ui.send.textContent = running ? "Queue" : "Send";
  ui.keys.textContent = running ? "Enter steers" : state === "waiting" ? "Sending cancels the question" : "";
  const waiting = ({ how, text }) => el("li", el("small", how === "steer" ? "Steer" : "Queued"), oneLine(text));
  ui.pending.replaceChildren(...[...(conversation?.pending.values() ?? [])].map(waiting));
  drawList();
  if (state !== shownState) {
    shownState = state;
    refreshList();
  }
}

function submit(how) {
  const text = ui.text.value;
  if (!text.trim() || ui.text.readOnly) return;
  ui.text.readOnly = staysAtEnd = true;
  attempt(async () => {
    if (!conversation) goTo((await client.call("POST", "/sessions")).id);
    await conversation.submit(how, text);
    ui.text.value = "";
  }).then(() => (ui.text.readOnly = false));
}

async function cancelTurn() {
  const { result } = await conversation.post("cancel");
  ui.text.value = [...(result?.undelivered ?? []).map((each) => each.text), ui.text.value].filter(Boolean).join("\n\n");
}

async function deleteSession() {
  if (!confirm("Delete this session for good?")) return;
  await client.call("DELETE", conversation.path);
  goTo(null);
}

// Wiring

function on(element, type, handle) {
  element.addEventListener(type, (event) => {
    event.preventDefault();
    handle();
  });
}

function followAddress() {
  const token = inFragment("token"); // a fragment is never sent to a server, and it leaves the history at once
  if (token) history.replaceState(null, "", location.pathname);
  if (client && !token) return openSession(inFragment("session"));
  const known = token ?? sessionStorage.getItem(TOKEN_KEY);
  return known ? signIn(known) : signOut();
}

on(ui["sign-in"], "submit", () => signIn(ui.token.value.trim()));
on(ui["sign-out"], "click", signOut);
on(ui.new, "click", () => goTo(null));
on(ui.more, "click", () => {
  listLimit += LIST_STEP;
  refreshList();
});
on(ui.composer, "submit", () => submit("send"));
on(ui.steer, "click", () => submit("steer"));
on(ui.cancel, "click", () => attempt(cancelTurn));
on(ui.retry, "click", () => attempt(() => conversation.post("resume")));
on(ui.fork, "click", () => attempt(async () => goTo((await conversation.post("fork")).id)));
on(ui.delete, "click", () => attempt(deleteSession));
ui.text.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  submit(conversation?.state === "running" ? "steer" : "send");
});

// The view follows the end of the conversation until the reader scrolls up, and again once they are back down.
let scrolledTo = 0;
ui.scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = ui.scroller;
  staysAtEnd = scrollHeight - scrollTop - clientHeight < 40 || (staysAtEnd && scrollTop >= scrolledTo);
  scrolledTo = scrollTop;
});
new ResizeObserver(() => staysAtEnd && ui.scroller.scrollTo(0, ui.scroller.scrollHeight)).observe(ui.timeline);

addEventListener("hashchange", followAddress);
setInterval(() => document.hidden || refreshList(), LIST_EVERY_MS);
followAddress();
