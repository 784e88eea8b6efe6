const STANDINGS = ["unexpected", "missing", "known", "pass", "upstream", "unsupported"];
const SIGNS = { unexpected: "✕", missing: "?", known: "!", pass: "✓", upstream: "✓" };
const CASES_AT_ONCE = 100;

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const address = (scope) => `#${scope.split("/").map((part) => encodeURIComponent(part.toWellFormed())).join("/")}`;
const within = (id, scope) => !scope || `${id}/`.startsWith(`${scope}/`);

// Strings become text nodes here, and nothing on this page is ever parsed as markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

function factTable(pairs) {
  const text = (value) => (value && typeof value === "object" ? JSON.stringify(value) : figure(value));
  const row = ([name, value]) => element("tr", {}, element("th", {}, name), element("td", {}, text(value)));
  return element("table", { className: "facts" }, ...pairs.map(row));
}

function searchedText(each) {
  return (each.searched ??= `${each.id} ${each.status} ${each.message ?? each.gist ?? ""} ${each.reason ?? ""}`.toLowerCase());
}

function tally(cases) {
  const counts = Object.fromEntries(STANDINGS.map((standing) => [standing, 0]));
  for (const each of cases) counts[each.standing] += 1;
  return counts;
}

function verdictCard({ yes, headline, detail }) {
  return element("p", { className: `answer ${yes ? "pass" : "unexpected"}` }, element("strong", {}, `${headline}: `), `${detail}.`);
}

function causeCard({ words, owner, count, cases: [first, ...others] }) {
  const link = (id) => element("a", { className: "name", href: address(id) }, id);
  const unnamed = count - 1 - others.length;
  return element("li", { className: "card cause unexpected" },
    element("div", { className: "heading" }, element("strong", {}, words), element("span", { className: "badge" }, owner.name)),
    element("p", { className: "quiet" }, owner.evidence),
    element("p", {}, "Cheapest case: ", link(first)),
    others.length && element("details", {},
      element("summary", { className: "quiet" }, `and ${counted(count - 1, "more case")}`),
      ...others.map((id) => element("div", {}, link(id))),
      unnamed && element("p", { className: "quiet" }, `and ${unnamed.toLocaleString("en")} others`)));
}

function findingCard({ title, lines, fails }) {
  return element("details", { className: `card finding ${fails ? "unexpected" : "unsupported"}`, open: fails && lines.length <= 5 },
    element("summary", {}, title), element("pre", {}, lines.join("\n")));
}

function matrixEntry(scope, cases) {
  if (!cases) return element("td", {}, "–");
  const counts = tally(cases);
  const present = STANDINGS.filter((standing) => counts[standing]);
  const applicable = cases.length - counts.unsupported;
  const title = present.map((standing) => `${counts[standing]} ${standing}`).join(", ");
  const text = applicable ? `${SIGNS[present[0]]} ${counts.pass}/${applicable}` : "unsupported";
  const link = element("a", { className: present[0] === "upstream" ? "pass" : present[0], href: address(scope), title, ariaLabel: `${scope}: ${title}` }, text);
  return element("td", {}, link);
}

function environmentFacts({ type, backend, build, variables, cpu_flags, identity, ...rest }) {
  const { switches, ...evidence } = identity ?? {};
  return factTable([build, rest, evidence, variables ?? {}].flatMap(Object.entries).map(([name, value]) => [name, value ?? "none"]));
}

function backendCard({ name, subject, models, modes, environments }) {
  const cases = report.cases.filter((each) => within(each.id, name));
  const groups = Map.groupBy(cases, (each) => each.id.split("/", 3).join("/"));
  const counts = tally(cases);
  const present = ["pass", "upstream", "known", "unexpected", "missing", "unsupported"].filter((standing) => counts[standing]);
  const share = (standing) => {
    const part = element("span", { className: standing });
    part.style.flexGrow = counts[standing];
    return part;
  };
  const total = (standing) => element("span", { className: `badge ${standing}` }, `${counts[standing].toLocaleString("en")} ${standing}`);
  const row = (model) => element("tr", {}, element("th", { scope: "row" }, model),
    ...modes.map((mode) => `${name}/${model}/${mode}`).map((scope) => matrixEntry(scope, groups.get(scope))));
  const header = element("tr", {}, ...["model", ...modes].map((text) => element("th", { scope: "col" }, text)));
  return element("section", { className: "card backend" },
    element("div", { className: "heading" }, element("h2", {}, name), element("span", { className: "quiet" }, subject)),
    element("div", { className: "bar" }, ...present.map(share)),
    element("div", { className: "totals" }, ...present.map(total)),
    element("div", { className: "scroll" },
      element("table", { className: "matrix" }, element("thead", {}, header), element("tbody", {}, ...models.map(row)))),
    environments.length && element("details", { className: "environment" },
      element("summary", { className: "quiet" }, "Build and environment"), ...environments.map(environmentFacts)));
}

function tableCard({ title, rows: [header, ...rows], legend }) {
  const row = ([name, ...entries]) =>
    element("tr", {}, element("th", { scope: "row" }, name), ...entries.map((text) => element("td", {}, text)));
  return element("details", { className: "card support" },
    element("summary", {}, title),
    element("div", { className: "scroll" }, element("table", {},
      element("thead", {}, element("tr", {}, ...header.map((text) => element("th", { scope: "col" }, text)))),
      element("tbody", {}, ...rows.map(row)))),
    element("p", { className: "quiet" }, legend));
}

function caseBody(each) {
  return element("div", { className: "body" },
    each.problem && element("p", { className: "callout unexpected" }, each.problem),
    each.reason && element("p", { className: "callout known" }, `Known failure: ${each.reason} `,
      each.link && element("a", { href: each.link, rel: "noreferrer" }, each.link)),
    each.standing === "missing" && element("p", {}, "Planned, but not in the report."),
    each.brief && each.standing !== "missing" && element("p", { className: "quiet" }, "The details of this case are in results.jsonl."),
    each.message && element("pre", { className: "message" }, each.message),
    each.plot && errorPlot(each.plot),
    each.explanation && element("pre", { className: "explanation" }, each.explanation),
    each.layers && errorPlot(each.layers),
    each.measurements && factTable(Object.entries(each.measurements)),
    ...(each.notes ?? []).map((note) => element("p", { className: "quiet" }, String(note))),
    each.reproduce && element("pre", { className: "command", title: "Reproduce this case" }, each.reproduce),
    element("p", { className: "links" },
      each.log && element("a", { className: "log", href: each.log }, "Engine log"),
      element("a", { href: address(each.id) }, "Link to this case"),
      each.seconds && element("span", { className: "quiet" }, `${figure(each.seconds)} s`)));
}

function caseRow(each, scope) {
  const status = ["known", "upstream"].includes(each.standing) ? `known ${each.status}` : each.status;
  const gist = each.problem || each.gist;
  const name = scope && each.id !== scope ? each.id.slice(scope.length + 1) : each.id;
  const row = element("details", { className: "case", open: each.id === scope },
    element("summary", {},
      element("span", { className: `badge ${each.standing}` }, status),
      element("span", { className: "name" }, name),
      gist && element("span", { className: "gist" }, gist)));
  // Built on first opening, which keeps thousands of plots out of the DOM.
  row.addEventListener("toggle", () => row.append(caseBody(each)), { once: true });
  return row;
}

function timings(scope) {
  const cells = scope ? report.cells.filter((cell) => within(cell[0], scope)) : [];
  const step = ([traffic, median, worst]) =>
    [`${traffic} step`, `median ${figure(median * 1000)} ms, worst ${figure(worst * 1000)} ms`];
  const table = ([cell, setup, boot, steps]) => factTable([
    ["engine", `${cell} (${setup ?? "plain"})`],
    ["boot", `${figure(boot)} s`],
    ...steps.map(step),
  ]);
  if (!cells.length) return [];
  return [element("details", {}, element("summary", { className: "quiet" }, "Boot and step times"), ...cells.map(table))];
}

function boots(scope) {
  const booted = scope ? report.boots.filter((boot) => within(boot[0], scope)) : [];
  const table = ([cell, setup, didBoot, rows]) => factTable([
    ["engine", `${cell} (${setup ?? "plain"})${didBoot ? "" : ", which did not boot"}`],
    ...rows.map((number) => report.rows[number]).map(([name, value]) => [name, value ?? "none"]),
  ]);
  if (!booted.length) return [];
  return [element("details", {}, element("summary", { className: "quiet" }, "Engine arguments, and what the suite changed"), ...booted.map(table))];
}

function currentScope() {
  const fragment = location.hash.slice(1);
  const scope = new URLSearchParams(`scope=${fragment}`).get("scope");
  return scope === "all" ? "" : scope;
}

function showCases() {
  const scope = currentScope();
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const standing = byId("standing").value;
  const matching = report.cases.filter((each) => within(each.id, scope)
    && (!standing || each.standing === standing) && words.every((word) => searchedText(each).includes(word)));
  const showMore = () => {
    const shown = byId("cases").childElementCount;
    byId("cases").append(...matching.slice(shown, shown + CASES_AT_ONCE).map((each) => caseRow(each, scope)));
    byId("more").hidden = shown + CASES_AT_ONCE >= matching.length;
  };
  byId("scope").textContent = scope.replaceAll("/", " / ") || "All cases";
  byId("everything").hidden = !scope;
  byId("count").textContent = counted(matching.length, "case");
  byId("timings").replaceChildren(...timings(scope), ...boots(scope));
  byId("cases").replaceChildren();
  byId("more").onclick = showMore;
  showMore();
  for (const link of document.querySelectorAll(".matrix a")) link.ariaCurrent = link.hash === location.hash;
}

function navigate() {
  // A filter left over from another scope would hide what was just asked for.
  byId("search").value = byId("standing").value = "";
  showCases();
  byId("browser").scrollTop = 0;
  byId("scope").scrollIntoView({ block: "nearest" });
}

for (const { alike: { status, standing, gist, reason }, cells } of report.brief) {
  for (const [cell, requirements] of Object.entries(cells)) {
    for (const requirement of requirements) report.cases.push({ id: `${cell}/${requirement}`, status, standing, gist, reason, brief: true });
  }
}
report.cases.sort((one, other) => STANDINGS.indexOf(one.standing) - STANDINGS.indexOf(other.standing));

byId("about").textContent = [
  `${counted(report.cases.length, "case")} on ${counted(report.backends.length, "backend")}`,
  report.reports > 1 && counted(report.reports, "report"),
  report.started.replace("T", " ").replace("+00:00", " UTC"),
].filter(Boolean).join(" · ");
byId("verdict").append(verdictCard(report.verdict));
byId("causes").append(...report.causes.map(causeCard));
byId("findings").append(...report.findings.filter((each) => each.fails).map(findingCard));
byId("rest").append(...report.findings.filter((each) => !each.fails).map(findingCard));
byId("backends").append(...report.backends.map(backendCard), element("p", { className: "quiet" },
  "Passed/applicable cases over all dtypes: ✓\u00a0nothing for the vendor to fix, !\u00a0known failure, ✕\u00a0unexpected, ?\u00a0missing."),
  ...report.tables.map(tableCard));
byId("standing").append(...STANDINGS.map((standing) => element("option", { value: standing }, standing)));
byId("search").oninput = byId("standing").onchange = showCases;
window.onhashchange = navigate;
showCases();
// The plain summary goes last, so that it stays wherever this script cannot run.
document.querySelector("main").hidden = false;
byId("plain").remove();
