// The server holds all state, so a reload or a second tab loses nothing. Whatever comes from the
// user's files is only ever set as text.

const CLASS_KEYS = [..."1234567890qwertyiopadfgjlzxcvbm"]; // without the keys that do other things
const POLL_MS = 1000;
const HEAT_DELAY_MS = 250; // someone who labels faster than this does not wait for the encoder
const STOPPED = "fedkin is not running, so that was not saved. All earlier labels are. Start `fedkin review` again, and open its new address.";

const $ = (selector) => document.querySelector(selector);
const address = (path) => `${path}${location.search}`;
const count = (number) => number.toLocaleString("en");
const remembered = new URLSearchParams(location.hash.slice(1));

const page = {
  view: remembered.get("view") ?? "label",
  name: remembered.get("name"), // the class to hunt for, or whose mistakes to check
  status: null,
  card: null,
  listed: [],
  ticked: new Set(), // for an example with several labels
  isBusy: false,
  trainedAt: null, // the last step before the button was pressed
};

function element(tag, text = "", properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function show(selector, text) {
  Object.assign($(selector), { textContent: text ?? "", hidden: !text });
}

// Talking to the server

async function ask(path, step) {
  const options = step && { method: "POST", body: JSON.stringify(step) };
  const response = await fetch(address(path), options).catch(() => null);
  if (!response || response.status === 403) throw new Error(STOPPED);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

// Keys are ignored until the answer is in view, so that no example is labeled unseen.
async function whileBusy(exchange) {
  if (page.isBusy) return;
  document.body.ariaBusy = page.isBusy = true;
  try {
    await exchange();
  } catch (error) {
    show("#message", error.message);
  } finally {
    document.body.ariaBusy = page.isBusy = false;
  }
}

function step(action, more = {}) {
  return whileBusy(async () => {
    const answer = await ask("step", { action, view: page.view, name: page.name, ...more });
    const picture = answer.card && answer.status.has_images ? await pictureOf(answer.card) : null;
    Object.assign(page, { status: answer.status, card: answer.card, listed: answer.listed });
    page.ticked = new Set(namesIn(page.card?.label ?? page.card?.guess));
    $("#typed").value = "";
    show("#message", answer.error);
    drawExample(picture);
    drawList();
    draw();
  });
}

async function pictureOf(card) {
  const picture = element("img", "", { src: address(`examples/${card.key}/plain.png`), alt: card.item });
  await picture.decode().catch(() => (picture.alt = "This image cannot be read any more. Skip it."));
  return picture;
}

async function poll() {
  const before = page.status;
  if (before && !page.isBusy && (before.training.is_running || !before.is_complete)) {
    const status = await ask("status").catch((error) => show("#message", error.message));
    if (status && page.status === before) {
      page.status = status;
      // A button that is drawn again loses a click that is under way.
      const [was, is] = [before, status].map((own) => JSON.stringify([{ ...own, answered: 0, training: 0 }, own.training.change]));
      if (was === is) drawTraining();
      else draw();
      if (before.training.is_running && !status.training.is_running) trained(status.training);
      else if (!page.card && page.view !== "model") step("look");
    }
  }
  setTimeout(poll, POLL_MS);
}

// What a person does

function give(label) {
  if (page.card) step("label", { key: page.card.key, label, seen: page.card.label });
}

function choose(name) {
  if (page.status.asks_for === "one") return give(name);
  if (!page.ticked.delete(name)) page.ticked.add(name);
  drawAnswer();
}

function accept() {
  give(page.status.asks_for === "several" ? [...page.ticked].join("|") || "none" : page.card.guess);
}

function submit(event) {
  event.preventDefault();
  const typed = $("#typed").value.trim();
  if (!typed) return;
  give(page.status.asks_for === "several" ? [...page.ticked, typed].join("|") : typed);
  if (page.status.may_add) $("#typed").blur();
}

function turnTo(view, name = null) {
  if (page.isBusy) return setTimeout(turnTo, 20, view, name);
  Object.assign(page, { view, name });
  history.replaceState(null, "", `#${new URLSearchParams(name ? { view, name } : { view })}`);
  step("look");
}

function train() {
  if (page.isBusy) return setTimeout(train, 20); // a label that is on its way must count
  whileBusy(async () => {
    page.status = await ask("train", {});
    page.trainedAt = page.status.last?.step;
    show("#message", "");
    draw();
    if (!page.status.training.is_running) trained(page.status.training); // it failed at once
  });
}

function trained(training) {
  if (training.error) show("#message", `Training failed, and your labels are kept. ${training.error}`);
  else if (page.status.last?.step === page.trainedAt) turnTo("model");
  else show("#message", "The new model is ready. The tab Model shows what changed."); // they are at work
}

function onKey(event) {
  const isTyping = event.target === $("#typed");
  if (!page.status) return;
  if (isTyping && event.key === "Escape") return event.target.blur();
  if (event.ctrlKey || event.metaKey || event.altKey || page.view === "model") return;
  const key = event.key.toLowerCase();
  if (isTyping && (page.status.may_add || !"su".includes(key))) return;
  if (key === "enter" && event.target.closest("button, a")) return; // it presses what has the focus
  if (key === "n" && page.status.may_add) {
    event.preventDefault();
    return $("#typed").focus();
  }
  const named = { enter: $("#accept").hidden ? "#keep" : "#accept", k: "#keep", s: "#skip", u: "#undo" }[key];
  const button = named ? $(named) : [...$("#classes").children].find(({ value }) => value === key);
  if (!button || button.hidden) return;
  event.preventDefault();
  if (!event.repeat) button.click(); // a key that is held down must not label a hundred
}

// Drawing

function namesIn(label) {
  const keys = (label ?? "").split("|").map((name) => name.trim().toLowerCase());
  return page.status.classes.map(({ name }) => name).filter((name) => keys.includes(name.toLowerCase()));
}

function draw() {
  const { status, view } = page;
  document.title = $("#site").textContent = `Labeling at ${status.site}`;
  $("#counts").textContent = status.examples === null
    ? "Reading the images. You can begin."
    : `${count(status.labeled)} of ${count(status.examples)} have a label, ${count(status.given)} from this page.`;
  for (const tab of document.querySelectorAll("nav button")) tab.ariaCurrent = tab.dataset.view === view;
  show("#doubtful", status.doubtful ? count(status.doubtful) : "");
  $("#work").hidden = view === "model";
  $("#model").hidden = view !== "model";
  drawAnswer();
  drawModel();
  drawTraining();
}

function drawExample(picture) {
  const { card, status } = page;
  document.body.dataset.item = card?.item ?? "";
  $("#pictures").hidden = !picture;
  $("#plain").replaceChildren(...(picture ? [picture] : []));
  $("#heat").hidden = !status.has_model;
  $("#heat img").removeAttribute("src");
  if (picture && status.has_model) {
    const source = address(`examples/${card.key}/heat.png`);
    setTimeout(() => page.card === card && ($("#heat img").src = source), HEAT_DELAY_MS);
  }
  show("#text", card?.text);
  $("#text").scrollTop = 0;
  $("#signal").hidden = !card?.signal;
  $("#signal").replaceChildren(...(card?.signal ?? []).flatMap(drawnChannel));
  $("#cells").replaceChildren(...(card?.cells ?? []).map(([heading, value]) => {
    const cell = element("div");
    cell.append(element("dt", heading), element("dd", value));
    return cell;
  }));
  show("#item", card?.item);
  show("#nothing", card ? "" : whyNothing());
}

function drawnChannel(values, channel) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const [chart, line] = ["svg", "polyline"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  chart.setAttribute("viewBox", `0 -0.05 ${values.length - 1} 1.1`);
  chart.setAttribute("preserveAspectRatio", "none");
  line.setAttribute("points", values.map((value, at) => `${at},${high > low ? (high - value) / (high - low) : 0.5}`).join(" "));
  chart.append(line);
  const range = `Channel ${channel + 1}, from ${+low.toPrecision(3)} to ${+high.toPrecision(3)}`;
  return [element("div", range, { className: "quiet" }), chart];
}

function whyNothing() {
  const { status, view, name } = page;
  if (!status.is_complete) return "The model is still looking through the examples.";
  if (view === "label") return status.skipped ? "Every example has a label, or was skipped." : "Every example has a label.";
  if (!status.has_model) return "Labels can be checked once a model has been trained.";
  return "There is no label left to check.";
}

function drawAnswer() {
  const { card, status, view } = page;
  const isTyped = !["one", "several"].includes(status.asks_for);
  const isSeveral = status.asks_for === "several";
  show("#guess", card && guessInWords(card));
  $("#accept").hidden = !card || isTyped || !(isSeveral || (card.guess && !card.agrees));
  $("#accept span").textContent = isSeveral ? `Save: ${[...page.ticked].join(", ") || "none applies"}` : `${card?.label ? "Change to" : "Label it"} “${card?.guess}”`;
  $("#keep").hidden = !card?.label;
  $("#keep span").textContent = `Keep “${card?.label}”`;
  const free = new Set(CLASS_KEYS);
  $("#classes").replaceChildren(...status.classes.slice(0, CLASS_KEYS.length).map(({ name, count: labels }) => {
    const [key] = free.has(name.toLowerCase()) ? [name.toLowerCase()] : free; // so that 1 is never the key of 0
    free.delete(key);
    const button = element("button", "", { value: key, disabled: !card, onclick: () => choose(name) });
    if (isSeveral) button.ariaPressed = page.ticked.has(name);
    button.append(element("kbd", key.toUpperCase()), element("span", name), element("small", count(labels), { title: "Labels so far" }));
    return button;
  }));
  const hasMore = status.classes.length > CLASS_KEYS.length;
  $("#typing").hidden = !card || !(isTyped || status.may_add || hasMore);
  $("#typed").ariaLabel = $("#typed").placeholder = isTyped ? status.asks_for : `${hasMore ? "Another" : "A new"} class (N)`;
  if (isTyped && card && view !== "model") $("#typed").focus({ preventScroll: true });
  $("#skip").disabled = !card;
  $("#undo").disabled = !status.last;
  show("#last", status.last && (status.last.label ? `Saved “${status.last.label}”.` : "Skipped the last one."));
  show("#unskip", status.skipped ? `Bring back the ${count(status.skipped)} skipped` : "");
  $("#hunting").hidden = view !== "label" || !status.classes.length;
  if ($("#names").children.length !== status.classes.length) { // or an open list would close
    $("#names").replaceChildren(...status.classes.map(({ name }) => new Option(name)));
    $("#hunt").replaceChildren(new Option("whatever helps most", ""), ...status.classes.map(({ name }) => new Option(`more of ${name}`, name)));
  }
  $("#hunt").value = page.name ?? "";
}

function guessInWords({ label, guess, confidence, value, low, high }) {
  const has = label ? `Its label is “${label}”. ` : "";
  if (value !== undefined) return `${has}The model expects ${+value.toPrecision(4)}, from ${+low.toPrecision(4)} to ${+high.toPrecision(4)}.`;
  if (!guess) return has || "What is this?";
  const sure = confidence === undefined ? "" : `, and is ${Math.min(99, Math.round(100 * confidence))}% sure`;
  return `${has}The model guesses “${guess.replaceAll("|", ", ")}”${sure}.`;
}

function drawList() {
  const { listed, card, name, status } = page;
  $("#list").hidden = !listed.length;
  const doubted = status.doubtful ? `The first ${status.doubtful === 1 ? "is" : `${count(status.doubtful)} are`} worth a second look.` : "None stands out as wrong.";
  $("#list-title").textContent = name ? `Labeled ${name}, and missed by the model` : `The labels that are likeliest to be wrong. ${doubted}`;
  $("#listed").replaceChildren(...listed.map(({ key, item, label, guess, agrees }) => {
    const button = element("button", "", { ariaPressed: key === card?.key, onclick: () => step("look", { key }).then(() => scrollTo(0, 0)) });
    if (status.has_images) button.append(element("img", "", { src: address(`examples/${key}/small.png`), alt: "", loading: "lazy" }));
    const words = element("span", agrees || label === guess ? label : `${label}, or ${guess}?`);
    words.append(element("span", item, { className: "quiet" }));
    button.append(words);
    return button;
  }));
}

function rowOf(cells) {
  const row = element("tr");
  for (const cell of cells) row.insertCell().append(cell);
  return row;
}

function drawModel() {
  const { status } = page;
  const { change } = status.training;
  show("#headline", status.headline[0] ?? "There is no model yet");
  show("#quality", status.has_model ? status.headline[1] : "Label a few examples of each class, and then train one.");
  $("#change").hidden = !change.length;
  const measure = status.classes.length ? "Right" : "Mean error";
  [$("#before").textContent, $("#after").textContent] = [`${measure} before`, `${measure} now`];
  $("#change tbody").replaceChildren(...change.map((row) => rowOf([row.name, count(row.count), row.before, row.after])));
  $("#mistakes").hidden = !status.mistakes.length;
  $("#mistakes tbody").replaceChildren(...status.mistakes.map(({ name, scored, wrong, taken_for }) => rowOf([
    wrong ? element("button", name, { className: "link", onclick: () => turnTo("check", name) }) : name,
    `${count(wrong)} of ${count(scored)}`,
    Object.entries(taken_for).map(([other, times]) => `${other} (${times})`).join(", "),
  ])));
  $("#places").textContent = `This model is in ${status.run}. Your labels are in ${status.file}.`;
}

function drawTraining() {
  const { training, is_complete, is_one_sites, has_model, answered, examples, labeled } = page.status;
  $("#train").textContent = training.is_running ? "Training…" : has_model ? "Train again" : "Train a model";
  $("#train").disabled = training.is_running || !(labeled || has_model);
  $("#log").hidden = !training.lines.length;
  $("#log pre").textContent = training.lines.join("\n");
  $("#busy").hidden = !training.is_running;
  let words = is_one_sites ? "This trains only your site's model, and sends nothing." : "This trains a new run with all the labels so far.";
  if (!is_complete) words = examples ? `The model has looked at ${count(answered)} of ${count(examples)} examples.` : "For now, these are from a sample.";
  if (training.is_running) words = `You can go on labeling. ${training.lines.at(-1) ?? ""}`;
  $("#progress").textContent = words;
}

for (const tab of document.querySelectorAll("nav button")) tab.onclick = () => turnTo(tab.dataset.view);
$("#accept").onclick = accept;
$("#keep").onclick = () => give(page.card.label);
$("#skip").onclick = () => step("skip", { key: page.card.key, seen: page.card.label });
$("#undo").onclick = () => step("undo", { seen: page.status.last.step });
$("#unskip").onclick = () => step("unskip");
$("#typing").onsubmit = submit;
$("#hunt").onchange = (event) => {
  event.target.blur();
  turnTo("label", event.target.value || null);
};
$("#heat img").onerror = () => ($("#heat").hidden = true);
$("#pictures").onclick = () => $("#pictures").classList.toggle("large");
$("#train").onclick = train;
// A button that was clicked gives the focus up, so that Enter goes on accepting the guess.
document.addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());
document.addEventListener("keydown", onKey);
step("look");
poll();
