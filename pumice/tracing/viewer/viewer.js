// Draws the trace that page.py embeds. Its text may come from a stranger: it goes into text nodes, never into markup.
"use strict";

const byId = (id) => document.getElementById(id);
const trace = JSON.parse(byId("trace").textContent);
const { groups, plans, kernels, sources, tensors } = trace;
const SVG = "http://www.w3.org/2000/svg";
let chosen = -1;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(2)) if (child || child === 0) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => filled(document.createElementNS(SVG, tag), attributes, children);
const faint = (text) => html("span", { class: "faint" }, text);
const table = (head, rows) => html("table", {},
  head && html("tr", {}, head.map((cell) => html("th", {}, cell))),
  rows.map((row) => html("tr", {}, row.map((cell) => html("td", {}, cell)))));

const sum = (numbers) => (numbers || []).reduce((a, b) => a + b, 0);
const short = (number) => (number && Math.abs(number) < 1e-3 ? number.toExponential(1) : String(Number(number.toPrecision(3))));
const count = (number) => number.toLocaleString("en");
const clipped = (text, length) => (text.length > length ? text.slice(0, length - 1) + "…" : text);
const duration = (us) => (us >= 1e6 ? `${short(us / 1e6)} s` : us >= 1e3 ? `${short(us / 1e3)} ms` : `${short(us)} µs`);
const label = (group) => `#${group.index} ${plans[group.plan].name}`;
const fileOf = (source) => `${source.file.split(/[\\/]/).pop()}:${source.line}`;

// The last index in a sorted list whose key is at most the value.
function search(items, key, value) {
  let low = 0, high = items.length - 1;
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (key(items[middle]) <= value) low = middle;
    else high = middle - 1;
  }
  return low;
}
const groupOf = (dispatch) => search(groups, (group) => group.index, dispatch);

let total = 0;
groups.forEach((group, number) => {
  group.users = [];
  group.findings = [];
  group.sourcesOf = [...new Set(group.makers.flat())];
  for (const maker of group.sourcesOf) groups[maker].users.push(number);
  group.us = sum(group.times) + sum(group.packings.map((packing) => sum(packing.times)));
  group.start = total;
  group.width = group.times ? group.us : 1;
  total += group.width;
});
for (const finding of trace.findings) groups[finding.group].findings.push(finding);

// The timeline

const canvas = byId("timeline");
let view = [0, total || 1];

function colour(name) {
  let hash = 0;
  for (const letter of name.split("+")[0]) hash = (hash * 31 + letter.codePointAt(0)) % 9973;
  return `hsl(${70 + (hash % 220)} 45% 76%)`; // no reds, which are for findings
}

function drawTimeline() {
  const width = canvas.clientWidth, ratio = devicePixelRatio, scale = width / (view[1] - view[0]);
  [canvas.width, canvas.height] = [width * ratio, canvas.clientHeight * ratio];
  const pen = canvas.getContext("2d"), x = (time) => (time - view[0]) * scale;
  pen.scale(ratio, ratio);
  pen.font = "11px system-ui, sans-serif";
  const bar = (start, length, top, height, fill, text) => {
    const left = Math.max(x(start), 0), wide = Math.min(x(start + length), width) - left;
    if (wide < 0) return;
    pen.fillStyle = fill;
    pen.fillRect(left, top, wide > 3 ? wide - 1 : Math.max(wide, 1), height);
    pen.fillStyle = "#1c2430";
    if (wide > 34) pen.fillText(clipped(text, Math.floor(wide / 7)), left + 3, top + height / 2 + 4);
  };
  let drawn = -1;
  for (let i = search(groups, (group) => group.start, view[0]); i < groups.length && groups[i].start < view[1]; i++) {
    const group = groups[i], plan = plans[group.plan];
    if (x(group.start + group.width) < drawn + 0.5) continue;
    drawn = x(group.start + group.width);
    bar(group.start, group.width, 8, 26, group.findings.length ? "#f2a1ae" : colour(plan.name), plan.name);
    let at = group.start;
    for (const launch of [...group.packings, group]) {
      (launch.times || []).forEach((us, k) => {
        bar(at, us, 36, 18, "#dde3ea", kernels[plans[launch.plan].commands[k].kernel].name);
        at += us;
      });
    }
  }
  const mark = (group, fill, top, height) => {
    pen.fillStyle = fill;
    pen.fillRect(x(group.start), top, Math.max(group.width * scale, 3), height);
  };
  for (const finding of trace.findings) mark(groups[finding.group], "#c4122f", 2, 5);
  if (chosen >= 0) mark(groups[chosen], "#1f5fbf", 55, 4);
  pen.fillStyle = "#5d6877";
  const rough = (view[1] - view[0]) / 6, unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * (rough / unit > 5 ? 10 : rough / unit > 2 ? 5 : 2), first = Math.ceil(view[0] / step);
  for (let i = first; i < first + 8; i++) {
    const time = i * step, [size, name] = time >= 1e3 ? [1e3, "ms"] : [1, "µs"];
    pen.fillRect(x(time), 60, 1, 10);
    pen.fillText(`${Number((time / size).toPrecision(9))} ${name}`, x(time) + 3, 70);
  }
}

function look(start, length) {
  const all = total || 1;
  length = Math.min(Math.max(length, all * 1e-7), all);
  start = Math.min(Math.max(start, 0), all - length);
  view = [start, start + length];
  drawTimeline();
}

const timeAt = (event) => view[0] + (event.offsetX / canvas.clientWidth) * (view[1] - view[0]);
const groupAt = (event) => search(groups, (group) => group.start, timeAt(event));
let drag = null;
canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  const factor = Math.exp(event.deltaY / 300), time = timeAt(event);
  look(time - (time - view[0]) * factor, (view[1] - view[0]) * factor);
}, { passive: false });
canvas.addEventListener("pointerdown", (event) => {
  drag = { x: event.clientX, view, moved: false };
  canvas.setPointerCapture(event.pointerId);
});
canvas.addEventListener("pointermove", (event) => {
  if (drag && (drag.moved ||= Math.abs(event.clientX - drag.x) > 3)) {
    const length = drag.view[1] - drag.view[0];
    look(drag.view[0] - ((event.clientX - drag.x) / canvas.clientWidth) * length, length);
  } else if (groups.length) {
    canvas.title = label(groups[groupAt(event)]);
  }
});
canvas.addEventListener("pointerup", (event) => {
  if (drag && !drag.moved) choose(groupAt(event));
  drag = null;
});
canvas.addEventListener("dblclick", () => look(0, total));

// The list. Only the rows in sight exist.

const ROW = 22, list = byId("list");
let listed = groups.map((_, number) => number);

function drawList() {
  byId("rows").style.height = `${listed.length * ROW}px`;
  const first = Math.floor(list.scrollTop / ROW);
  byId("rows").replaceChildren(...listed.slice(first, first + Math.ceil(list.clientHeight / ROW) + 1).map((number, i) => {
    const group = groups[number], source = sources[group.sources[0]];
    const row = html("div",
      { class: group.findings.length ? "row wrong" : "row", role: "option", "aria-selected": number === chosen, click: () => choose(number) },
      faint(`#${group.index}`), html("span", {}, plans[group.plan].name), faint(source.module || fileOf(source)),
      faint(group.times ? duration(group.us) : ""));
    row.style.top = `${(first + i) * ROW}px`;
    return row;
  }));
}

function words(group) {
  const plan = plans[group.plan];
  return group.words ??= [
    plan.name,
    ...plan.commands.map((command) => kernels[command.kernel].name),
    ...group.sources.map((number) => `${sources[number].module} ${fileOf(sources[number])}`),
    ...group.findings.map((finding) => finding.title),
  ].join(" ").toLowerCase();
}

byId("filter").addEventListener("input", ({ target }) => {
  const jump = /^#(\d*)$/.exec(target.value.trim()), wanted = jump ? [] : target.value.toLowerCase().split(/\s+/);
  listed = groups.map((_, number) => number).filter((number) => wanted.every((word) => words(groups[number]).includes(word)));
  list.scrollTop = 0;
  drawList();
  if (jump && jump[1]) choose(groupOf(Number(jump[1])));
});
list.addEventListener("scroll", drawList);
addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step) return;
  event.preventDefault();
  choose(listed[Math.min(Math.max(listed.indexOf(chosen) + step, 0), listed.length - 1)]);
});

// The graph: what the chosen dispatch read, and what read it, a few steps each way.

function drawGraph() {
  const graph = byId("graph"), WIDE = 142, HIGH = 34, ACROSS = 164, DOWN = 42, MOST = 4;
  const reach = Math.max(Math.floor((graph.clientWidth / ACROSS - 1) / 2), 1);
  const columns = new Map([[0, [chosen]]]), seen = new Set([chosen]), hidden = new Map();
  for (const [way, next] of [[-1, "sourcesOf"], [1, "users"]]) {
    for (let step = 1; step <= reach; step++) {
      const found = [...new Set(columns.get(way * (step - 1)).flatMap((number) => groups[number][next]))].filter((number) => !seen.has(number));
      columns.set(way * step, found.slice(0, MOST));
      hidden.set(way * step, found.length - MOST);
      for (const number of found.slice(0, MOST)) seen.add(number);
    }
  }
  const height = Math.max(2, ...[...columns.values()].map((column) => column.length)) * DOWN + 24, places = new Map(), more = [];
  for (const [step, column] of columns) {
    const x = (graph.clientWidth - WIDE) / 2 + step * ACROSS, top = (height - column.length * DOWN + DOWN - HIGH) / 2;
    column.forEach((number, i) => places.set(number, [x, top + i * DOWN]));
    if (hidden.get(step) > 0) more.push(svg("text", { x, y: height - 4, class: "faint" }, `and ${count(hidden.get(step))} more`));
  }
  const edges = [...places].flatMap(([number, [x, y]]) => groups[number].sourcesOf.filter((maker) => places.has(maker)).map((maker) => {
    const [left, from, to] = [places.get(maker)[0] + WIDE, places.get(maker)[1] + HIGH / 2, y + HIGH / 2];
    return svg("path", { d: `M${left} ${from}C${left + 16} ${from} ${x - 16} ${to} ${x} ${to}` });
  }));
  const nodes = [...places].map(([number, [x, y]]) => {
    const group = groups[number], marks = [number === chosen && "chosen", group.findings.length && "wrong"].filter(Boolean);
    return svg("g", { class: marks.join(" "), click: () => choose(number) },
      svg("title", {}, label(group)), svg("rect", { x, y, width: WIDE, height: HIGH, rx: 4 }),
      svg("text", { x: x + 6, y: y + 14 }, clipped(label(group), 18)),
      svg("text", { x: x + 6, y: y + 28, class: "faint" }, clipped(plans[group.plan].outputs[0].replaceAll(" ", ""), 21)));
  });
  graph.setAttribute("height", height);
  graph.replaceChildren(...edges, ...nodes, ...more);
}

// The details

const link = (number, text = label(groups[number])) => html("button", { click: () => choose(number) }, text);

function picture(png, name) {
  return html("img", { src: `data:image/png;base64,${png}`, alt: name, click: ({ target }) => target.parentNode.classList.toggle("large") });
}

function histogram(counts) {
  const top = Math.log1p(Math.max(...counts));
  return svg("svg", { class: "histogram", viewBox: `0 0 ${counts.length} 1`, preserveAspectRatio: "none" },
    svg("title", {}, "Histogram, with counts on a log scale"),
    counts.map((n, x) => svg("rect", { x, y: 1 - Math.log1p(n) / top, width: 0.9, height: Math.log1p(n) / top })));
}

function tensorCard(name, layout, tensor, makers = []) {
  const broken = tensor && tensor.nan + tensor.inf > 0;
  return html("figure", { class: broken ? "wrong" : "" },
    html("figcaption", {}, html("b", {}, name), makers.map((maker) => [" ", link(maker, `from #${groups[maker].index}`)]), html("p", {}, layout)),
    tensor?.image && [picture(tensor.image, name), html("p", { class: "faint" }, tensor.caption)],
    tensor?.histogram && [histogram(tensor.histogram), html("p", {}, `${short(tensor.low)} to ${short(tensor.high)}`), html("p", {}, `mean ${short(tensor.mean)}`)],
    broken && html("b", {}, `${count(tensor.nan)} NaN (red), ${count(tensor.inf)} infinite (orange)`));
}

function kernelCards(launch, packs) {
  return plans[launch.plan].commands.map((command, i) => {
    const kernel = kernels[command.kernel];
    const facts = [
      `${command.workgroups.join("×")} workgroups`,
      launch.times && `${launch.measured ? "" : "about "}${duration(launch.times[i])}`,
      launch.barriers[i] === "1" && "after a barrier",
      packs && "packs weights",
    ];
    const folded = (title, text) => text && html("details", {}, html("summary", {}, title), html("pre", {}, text));
    return html("div", { class: "kernel" },
      html("p", {}, html("b", {}, kernel.name), " ", faint(facts.filter(Boolean).join(", "))),
      html("div", { class: "cards" },
        table(["binding", "access", "bytes"], command.bindings.map((one) => [one.name, one.access, count(one.size)])),
        table(["push constant", "value"], Object.entries(command.push_constants).map(([name, value]) => [name, value?.float ?? JSON.stringify(value)]))),
      folded("Specialization", Object.entries(kernel.specialization).map((pair) => pair.join(" = ")).join("\n")),
      folded("Generated GLSL", kernel.generated));
  });
}

function drawDetails() {
  const group = groups[chosen], plan = plans[group.plan];
  const facts = [
    group.us && `${duration(group.us)}, ${short(plan.flops / group.us / 1e6)} TFLOP/s, ${short(plan.bytes / group.us / 1e3)} GB/s`,
    group.run !== undefined && `captured graph, run ${group.run}`,
    ...plan.tuning.map((one) => `variant ${one.family}/${one.chosen} (of ${one.variants.length})`),
  ];
  const members = plan.members.map((text, i) => {
    const source = sources[group.sources[i]], forward = group.forwards[i];
    const before = forward !== null && groups[groupOf(forward)];
    return html("div", { class: "member" },
      html("code", {}, `#${group.index + i} ${text}`),
      html("p", { title: source.file }, faint(`${source.module && source.module + ", "}${fileOf(source)} `), html("code", {}, source.text)),
      before && html("p", {}, "Backward of ", link(groupOf(forward), `#${forward}`), faint(`, ${fileOf(sources[before.sources[forward - before.index]])}`)));
  });
  const maps = group.findings.flatMap((finding) => finding.maps).map((png) => html("figure", { class: "wrong" },
    html("figcaption", {}, html("b", {}, "Wrong elements"), html("p", {}, "red, in any plane")), picture(png, "Wrong elements")));
  byId("details").replaceChildren(html("div", {},
    html("h2", {}, label(group)),
    html("p", { class: "faint" }, facts.filter(Boolean).join("; ")),
    group.findings.map((finding) => html("p", { class: "finding" }, html("b", {}, `${finding.title}: `), finding.problem)),
    members,
    html("h3", {}, trace.about.data ? "Tensors" : "Tensors (recorded without values)"),
    html("div", { class: "cards" }, maps,
      plan.outputs.map((layout, i) => tensorCard(`Output ${i}`, layout, tensors[group.outputs?.[i]])),
      plan.inputs.map((layout, i) => tensorCard(`Input ${i}`, layout, tensors[group.inputs?.[i]], group.makers[i]))),
    html("h3", {}, "Kernels"),
    group.packings.map((packing) => kernelCards(packing, true)), kernelCards(group, false)));
}

function choose(number) {
  const group = groups[number];
  if (!group) return;
  chosen = number;
  history.replaceState(null, "", `#${group.index}`);
  const top = listed.indexOf(number) * ROW;
  if (top >= 0 && (top < list.scrollTop || top + ROW > list.scrollTop + list.clientHeight)) list.scrollTop = top - list.clientHeight / 2;
  const length = view[1] - view[0], inSight = group.start + group.width >= view[0] && group.start <= view[1];
  look(inSight ? view[0] : group.start - length / 2, length);
  drawList();
  drawDetails();
  drawGraph();
}

function chooseFromAddress() {
  const given = /^#(\d+)$/.exec(location.hash);
  choose(given ? groupOf(Number(given[1])) : trace.findings[0]?.group ?? 0);
}

const dispatches = groups.length && groups.at(-1).index + groups.at(-1).sources.length;
document.title = `${trace.name} – Pumice trace`;
byId("name").textContent = trace.name;
byId("about").textContent = [
  `${count(dispatches)} dispatches in ${count(groups.length)} launches`,
  ...new Set(trace.devices.map((device) => `${device.name}, driver ${device.driver}`)),
].join("; ");
const headlines = trace.findings.filter((finding) => finding.title !== "Wrong"), others = trace.findings.length - headlines.length;
filled(byId("verdict"), {}, [
  headlines.map((finding) => html("button", { class: "wrong", click: () => choose(finding.group) }, `${finding.title}: ${label(groups[finding.group])}`)),
  others > 0 && faint(`${count(others)} more wrong after it`),
  trace.notes.map((note) => html("span", {}, note)),
]);
byId("totals").append(table(["operator", "calls", "time", "TFLOP/s", "GB/s"], trace.operators.map((row) =>
  [row.operator, count(row.calls), ...(row.seconds ? [duration(row.seconds * 1e6), short(row.tflops), short(row.gb_per_second)] : [])])));
addEventListener("resize", () => choose(chosen));
addEventListener("hashchange", chooseFromAddress);
drawList();
chooseFromAddress();
