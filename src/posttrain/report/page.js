"use strict";
// A run's text reaches the page only through `make`, as text nodes.

const { runs, panels } = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#2f7ed8", "#e8710a", "#1e9e5a", "#d6336c", "#8e5bd4", "#0aa5b5", "#9c6b3c", "#7c8590"];
const DASHES = ["", "6 3", "2 3", "8 3 2 3"];
const PLOT = { width: 340, height: 170, left: 46, right: 10, top: 8, bottom: 18 };
const FULL_SHADE_KL = 5;
const INLINE_KL = 0.5;
const state = { smoothing: 0, kind: null, step: null, order: "", search: "" };

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(2)) if (child !== null && child !== false) element.append(child);
  return element;
}
const make = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const draw = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const colour = (index) => COLOURS[index % COLOURS.length];
const swatch = (paint) => make("span", { class: "swatch", style: `background: ${paint}` });
const runName = (run) => [runs.length > 1 && swatch(colour(runs.indexOf(run))), run.name];
const nearest = (items, distance) => items.reduce((best, item) => (distance(item) < distance(best) ? item : best));

function number(value) {
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e6) ? Number(value.toPrecision(3)).toExponential() : `${Number(value.toPrecision(4))}`;
}

// The tooltip

const tip = make("div", { id: "tip", class: "card", hidden: "" });
const hideTip = () => (tip.hidden = true);

function showTip(event, ...children) {
  tip.replaceChildren(make("div", {}, ...children));
  tip.hidden = false;
  const below = event.clientY + 18;
  tip.style.left = `${Math.max(4, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${below + tip.offsetHeight < innerHeight ? below : event.clientY - tip.offsetHeight - 10}px`;
}

// The runs side by side

function table(rows) {
  const names = runs.length > 1 && make("tr", {}, make("th"), runs.map((run) => make("th", {}, runName(run))));
  const lines = rows.map(({ name, cells, differs }) =>
    make("tr", { class: differs ? "differs" : "" }, make("th", { scope: "row" }, name), cells.map((cell) => make("td", {}, cell))),
  );
  return make("table", {}, names, lines);
}

function overview() {
  const settings = [...new Set(runs.flatMap((run) => Object.keys(run.about)))].map((name) => {
    const cells = runs.map((run) => run.about[name] ?? "");
    return { name, cells, differs: new Set(cells).size > 1 && name !== "command" };
  });
  const change = (points) => (points ? [...new Set([points[0], points.at(-1)].map(([, value]) => number(value)))].join(" → ") : "");
  const results = panels
    .flatMap(([, names]) => names)
    .filter((name) => name.startsWith("eval_") || name === "reward" || name === "loss")
    .map((name) => ({ name, cells: runs.map((run) => change(run.curves[name])) }));
  const steps = { name: "steps", cells: runs.map((run) => `${run.curves.step?.at(-1)[0] ?? ""}`) };
  const isShown = ({ name, differs }) => differs || ["recipe", "student", "teachers", "data"].includes(name);
  const rest = make("details", {}, make("summary", {}, "All settings"), table(settings));
  const card = make("div", { class: "card" }, table([...settings.filter(isShown), steps, ...results]), rest);
  return settings.length + results.length > 0 && [make("h2", {}, runs.length > 1 ? "Runs" : "Run"), card];
}

// Curves

function ticks(low, high, least = 0) {
  const rough = (high - low) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(least, [1, 2, 5, 10].find((factor) => factor * power >= rough) * power);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

function smoothed(points) {
  let sum = 0;
  let weight = 0;
  return points.map(([step, value]) => {
    sum = sum * state.smoothing + value;
    weight = weight * state.smoothing + 1;
    return [step, sum / weight];
  });
}

function linesOf(names) {
  // Among several runs the colour tells the run, and the dashes the metric.
  const isAlone = runs.length === 1;
  return runs.flatMap((run, runIndex) =>
    names.flatMap((name, index) => {
      const style = { stroke: colour(isAlone ? index : runIndex), "stroke-dasharray": DASHES[isAlone ? 0 : index % DASHES.length] };
      const end = (which) => (name.includes("pass@1") && run.curves[name.replace("pass@1", `pass@1_${which}`)]) || [];
      const band = end("low").concat(end("high").toReversed());
      const line = { name, label: isAlone ? name : `${run.name}: ${name}`, points: run.curves[name], band, style };
      return Object.hasOwn(run.curves, name) ? [line] : [];
    }),
  );
}

function chart(title, names) {
  const { width, height, left, right, top, bottom } = PLOT;
  const lines = linesOf(names);
  const all = lines.flatMap((line) => line.points.concat(line.band));
  const last = all.reduce((most, [step]) => Math.max(most, step), 1);
  let [low, high] = all.reduce(([least, most], [, value]) => [Math.min(least, value), Math.max(most, value)], [Infinity, -Infinity]);
  const margin = (high - low > 1e-9 * Math.abs(high) ? high - low : Math.abs(high) || 1) * 0.08;
  [low, high] = [low >= 0 ? Math.max(0, low - margin) : low - margin, high + margin];
  const x = (step) => left + (step / last) * (width - left - right);
  const y = (value) => top + ((high - value) / (high - low)) * (height - top - bottom);
  const placed = (points) => points.map(([step, value]) => `${x(step)},${y(value)}`).join(" ");
  const path = (points, style, opacity) => draw("polyline", { points: placed(points), fill: "none", "stroke-width": 1.5, opacity, ...style });
  const cursor = draw("line", { class: "cursor", y1: top, y2: height - bottom, visibility: "hidden" });

  function stepAt(event) {
    const box = event.currentTarget.getBoundingClientRect();
    const place = ((event.clientX - box.left) / box.width) * width;
    return nearest(all, ([step]) => Math.abs(x(step) - place))[0];
  }
  function hover(event) {
    const step = stepAt(event);
    fill(cursor, { x1: x(step), x2: x(step), visibility: "visible" }, []);
    const rows = lines.map(({ label, points, style }) => {
      const [own, value] = nearest(points, (point) => Math.abs(point[0] - step));
      const when = make("td", { class: "faint" }, own === step ? "" : `step ${own}`);
      return make("tr", {}, make("td", {}, swatch(style.stroke), label), make("td", {}, number(value)), when);
    });
    showTip(event, make("b", {}, `step ${step}`), make("table", {}, rows));
  }
  function leave() {
    cursor.setAttribute("visibility", "hidden");
    hideTip();
  }
  const click = (event) => goTo(stepAt(event), names.every((name) => name.startsWith("eval_")) ? "held out" : "training");

  const plot = draw(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title, mousemove: hover, mouseleave: leave, click },
    ticks(low, high).map((value) => [
      draw("line", { class: "grid", x1: left, x2: width - right, y1: y(value), y2: y(value) }),
      draw("text", { x: left - 5, y: y(value) + 3, "text-anchor": "end" }, number(value)),
    ]),
    ticks(0, last, 1).map((step) => draw("text", { x: x(step), y: height - 4, "text-anchor": "middle" }, `${step}`)),
    lines.map(({ name, points, band, style }) => {
      const isSmoothed = state.smoothing > 0 && !name.startsWith("eval_");
      const dots = points.length < 30 ? points : [];
      return [
        band.length > 0 && draw("polygon", { points: placed(band), fill: style.stroke, opacity: 0.15 }),
        path(points, style, isSmoothed ? 0.2 : 1),
        isSmoothed && path(smoothed(points), style, 1),
        ...dots.map(([step, value]) => draw("circle", { cx: x(step), cy: y(value), r: 2.2, fill: style.stroke })),
      ];
    }),
    cursor,
  );
  const keys = names.map((name) => {
    const style = { ...lines.find((line) => line.name === name).style, ...(runs.length > 1 && { stroke: "currentColor" }) };
    return make("span", {}, draw("svg", { width: 22, height: 8 }, draw("line", { x2: 18, y1: 4, y2: 4, "stroke-width": 2, ...style })), name);
  });
  return make("div", { class: "card" }, make("h3", {}, title), plot, make("div", { class: "legend faint" }, keys));
}

function curves() {
  const grid = make("div", { class: "panels" });
  const show = () => grid.replaceChildren(...panels.map(([title, names]) => chart(title, names)));
  function input(event) {
    state.smoothing = Number(event.target.value);
    show();
  }
  show();
  const slider = make("label", {}, "Smoothing", make("input", { type: "range", min: 0, max: 0.98, step: 0.02, value: 0, input }));
  const hint = kinds.length > 0 && make("span", { class: "faint" }, "Click a curve to read the replies of that step.");
  const colours = runs.length > 1 && runs.map((run) => make("span", {}, runName(run)));
  return [make("h2", { id: "curves" }, "Curves"), make("div", { class: "controls" }, colours, slider, hint), grid];
}

// Replies

const kinds = [...new Set(runs.flatMap((run) => run.sets.map((set) => set.kind)))];
const setsOf = (run) => run.sets.filter((set) => set.kind === state.kind);
const stepsOnOffer = () => [...new Set(runs.flatMap(setsOf).map((set) => set.step))].sort((one, other) => one - other);
const shade = (kl) => `background: rgb(255 100 30 / ${(0.75 * Math.sqrt(Math.min(1, Math.max(0, kl) / FULL_SHADE_KL))).toFixed(2)})`;
const spelt = (token) => (/^\uFFFD+$/.test(token.trim()) ? "(part of a character)" : JSON.stringify(token));
const percent = (share) => (share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);

function explanation([text, kl, teachers, student]) {
  const head = make("div", {}, make("b", { class: "token" }, spelt(text)), kl === "given" ? " is not the model's own" : ` KL ${number(kl)}`);
  if (!teachers) return [head];
  const models = [...teachers.map(([name, choices]) => [`teacher ${name}`, choices]), ["student", student]];
  const cells = ([token, share, isOwn] = []) =>
    [token === undefined ? "" : spelt(token), token === undefined ? "" : percent(share)].map((cell) =>
      make("td", { class: isOwn ? "token own" : "token" }, cell),
    );
  const depth = Math.max(...models.map(([, choices]) => choices.length));
  const rows = Array.from({ length: depth }, (_, rank) => make("tr", {}, models.map(([, choices]) => cells(choices[rank]))));
  return [head, make("table", {}, make("tr", {}, models.map(([name]) => make("th", { colspan: 2 }, name))), rows)];
}

function replyText(spans) {
  const spanOf = new Map();
  const parts = spans.map((span) => {
    const [text, kl, teachers] = span;
    if (kl === null) return text;
    const look = kl === "given" ? { class: "given" } : { class: teachers ? "explained" : "", style: shade(kl) };
    // A line break has no width to shade.
    const [, start, breaks] = teachers ? text.match(/^(.*?)(\n*)$/s) : [text, text, ""];
    const element = make("span", look, start + "↵".repeat(breaks.length));
    spanOf.set(element, span);
    const others = (teachers ?? []).map(([, [best]]) => best).filter(([token, , isOwn]) => !isOwn && !token.includes("\uFFFD"));
    const preferred = [...new Set(others.map(([token]) => token.trim() || spelt(token)))].join(" | ");
    return [element, kl >= INLINE_KL && preferred !== "" && make("span", { class: "preferred" }, preferred), breaks];
  });
  const mousemove = (event) => (spanOf.has(event.target) ? showTip(event, ...explanation(spanOf.get(event.target))) : hideTip());
  return make("div", { class: "text reply", mousemove, mouseleave: hideTip }, parts);
}

function cards(replies) {
  const matches = (reply) => (reply.prompt + reply.spans.map(([text]) => text).join("")).toLowerCase().includes(state.search);
  const shown = replies.filter(matches);
  if (state.order) {
    const [key, sign] = state.order.split(" ");
    shown.sort((one, other) => sign * ((one[key] ?? 0) - (other[key] ?? 0)));
  }
  const byPrompt = new Map();
  for (const reply of shown) byPrompt.set(reply.prompt, [...(byPrompt.get(reply.prompt) ?? []), reply]);
  return [...byPrompt].map(([prompt, own]) =>
    make(
      "div",
      { class: "card" },
      make("div", { class: "faint" }, own[0].place),
      make("div", { class: "text prompt" }, prompt),
      own.map((reply) => [make("div", { class: "facts" }, reply.facts.map((fact) => make("span", {}, fact))), replyText(reply.spans)]),
    ),
  );
}

function column(run, set) {
  const note = (text) => make("p", { class: "faint" }, text);
  const shown = set ? cards(set.replies) : [];
  return make(
    "div",
    {},
    make("h3", {}, runName(run), set ? `: ${set.title}` : ""),
    shown.length ? shown : note("No such replies."),
    set?.left_out > 0 && note(`"posttrain samples" prints ${set.left_out} more.`),
  );
}

function columnsOf(run) {
  // An evaluation has a set for each of its models, and no steps.
  const sets = setsOf(run);
  if (!sets.length) return [column(run, null)];
  return (state.step === null ? sets : [nearest(sets, ({ step }) => Math.abs(step - state.step))]).map((set) => column(run, set));
}

const columns = make("div", { class: "columns with-preferred" });
const kindMenu = make("select", { change: (event) => showReplies({ kind: event.target.value }) }, kinds.map((kind) => make("option", { value: kind }, kind)));
const stepSlider = make("input", { type: "range", min: 0, input: (event) => showReplies({ step: stepsOnOffer()[event.target.value] }) });
const stepLabel = make("b");

function showReplies(changes) {
  Object.assign(state, changes);
  const steps = stepsOnOffer();
  state.step = state.step === null ? steps.at(-1) : nearest(steps, (step) => Math.abs(step - state.step));
  kindMenu.value = state.kind;
  stepSlider.max = steps.length - 1;
  stepSlider.value = steps.indexOf(state.step);
  stepSlider.disabled = steps.length < 2;
  stepLabel.textContent = state.step ?? "";
  columns.replaceChildren(...runs.flatMap(columnsOf));
  columns.style.setProperty("--rows", Math.max(...[...columns.children].map((own) => own.children.length)));
  for (const prompt of columns.querySelectorAll(".prompt")) prompt.scrollTop = prompt.scrollHeight; // the question is at its end
}

function goTo(step, kind) {
  if (!kinds.length) return;
  showReplies({ step, kind: kinds.includes(kind) ? kind : state.kind });
  hideTip();
  document.getElementById("replies").scrollIntoView();
}

function replies() {
  const orders = { "": "as sampled", "kl -1": "highest KL", "reward 1": "lowest reward", "reward -1": "highest reward", "length -1": "longest" };
  const options = Object.entries(orders).map(([value, label]) => make("option", { value }, label));
  const hasKL = runs.some((run) => run.sets.some((set) => set.replies.some((reply) => reply.kl !== null)));
  const toggle = (event) => columns.classList.toggle("with-preferred", event.target.checked);
  const controls = make(
    "div",
    { class: "controls sticky" },
    make("label", {}, "Show", kindMenu),
    kinds.some((kind) => kind !== "evaluation") && make("label", {}, "Step", stepSlider, stepLabel),
    make("label", {}, "Order", make("select", { change: (event) => showReplies({ order: event.target.value }) }, options)),
    make("input", { type: "search", placeholder: "Find text", input: (event) => showReplies({ search: event.target.value.toLowerCase() }) }),
    hasKL && make("label", {}, make("input", { type: "checkbox", checked: "", change: toggle }), "Show", make("span", { class: "preferred" }, "the teacher's token")),
    hasKL && make("span", { class: "scale" }, "KL ", [0, 0.1, 0.5, 2, FULL_SHADE_KL].map((kl) => make("span", { style: shade(kl) }, `${kl}`))),
  );
  const hint = hasKL && make("div", { class: "faint" }, "Point at a token for its KL. An underlined one also has each model's likeliest tokens.");
  return [make("h2", { id: "replies" }, "Replies"), hint, controls, columns];
}

const heading = runs.map((run) => run.name).join(", ");
document.title = `${heading} · posttrain`;
const links = [panels.length > 0 && make("a", { href: "#curves" }, "Curves"), kinds.length > 0 && make("a", { href: "#replies" }, "Replies")];
fill(document.body, {}, [
  make("header", {}, make("h1", {}, heading), links),
  overview(),
  panels.length > 0 && curves(),
  kinds.length > 0 && replies(),
  tip,
]);
if (kinds.length) showReplies({ kind: kinds[0] });
