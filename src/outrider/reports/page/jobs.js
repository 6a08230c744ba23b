// The table of jobs, with a timeline of their attempts.

const PHASES = ["failed", "errored", "running", "ending", "queued", "waiting", "cancelled", "skipped", "passed"];
const [QUEUED, RUNNING, LOST, PRODUCTIVE] = [0, 1, 2, 3];

const jobFilter = html("input", { type: "search", placeholder: "Filter by job, node or cause", "aria-label": "Filter" });

function showJobsWith(words) {
  jobFilter.value = words;
  jobFilter.dispatchEvent(new Event("input"));
  document.getElementById("jobs").scrollIntoView({ behavior: "smooth" });
}

function lane(job) {
  const percent = (seconds) => `${(100 * seconds) / (run.elapsed || 1)}%`;
  const bar = (kind, label, from, to) =>
    html("i", {
      class: kind,
      title: `${label} for ${duration(to - from)}`,
      style: `left:${percent(from)};width:${percent(to - from)}`,
    });
  const bars = job.attempts.map((attempt, index) => {
    const [submitted, started, ended] = attempt.span;
    const kept = ended - (attempt.lost ?? 0);
    const broke = job.phase === "failed" && index === job.attempts.length - 1;
    return [
      bar("wait", "waiting", index ? job.attempts[index - 1].span[2] : submitted, started),
      kept - started > 0.002 && bar(broke ? "broke" : "work", "running", started, kept),
      kept < ended && bar("lost", "lost", kept, ended),
    ];
  });
  return html("div", { class: "lane" }, bars);
}

function attemptDetail(job, attempt) {
  const log = `${job.folder}/${attempt.number}/output.log`;
  const facts = [
    attempt.fault,
    attempt.nodes.length && `on ${attempt.nodes.join(", ")}`,
    `id ${attempt.id}`,
    attempt.code != null && `exit code ${attempt.code}`,
  ];
  return html("article", {},
    html("b", {}, `Attempt ${attempt.number}`), attempt.what && `: ${attempt.what}`,
    html("p", { class: "muted" }, `${facts.filter(Boolean).join(" · ")} · `,
      html("a", { href: log.split("/").map(encodeURIComponent).join("/") }, log)),
    attempt.evidence && html("blockquote", {}, attempt.evidence),
    attempt.tail && html("pre", {}, attempt.tail));
}

function toggleDetail(job, row) {
  const open = row.getAttribute("aria-expanded") === "true";
  row.setAttribute("aria-expanded", !open);
  if (open) return row.nextElementSibling.remove();
  const measured = Object.entries(job.metrics ?? {}).map(([name, value]) => `${name} ${number(value)}`);
  const about = [job.reason, ...measured].filter(Boolean).join(" · ") || (!job.attempts.length && "Not submitted.");
  row.after(html("tr", { class: "detail" }, html("td", { colspan: row.cells.length },
    about && html("article", {}, about), job.attempts.map((attempt) => attemptDetail(job, attempt)))));
}

function jobColumns() {
  const time = (title, which) => ({
    title, style: "number", by: (job) => job.times[which],
    cell: (job) => (job.times[which] ? duration(job.times[which]) : ""),
  });
  const nodes = (job) => job.attempts.at(-1)?.nodes ?? [];
  const brief = (names) => (names.length > 3 ? `${names[0]} +${names.length - 1}` : names.join(", "));
  const productive = {
    title: "Productive", style: "number", by: (job) => job.times[PRODUCTIVE] ?? -1,
    cell: (job) => (job.times[PRODUCTIVE] == null ? "" : `${Math.round(100 * job.times[PRODUCTIVE])}%`),
  };
  return [
    { title: "Job", style: "name", by: (job) => job.name, cell: (job) => job.name },
    { title: "Outcome", by: (job) => PHASES.indexOf(job.phase), cell: (job) => badge(job.phase) },
    { title: "Nodes", by: (job) => nodes(job).join(), cell: (job) => brief(nodes(job)) },
    time("Queued", QUEUED),
    time("Running", RUNNING),
    ...(run.jobs.some((job) => job.times[LOST]) ? [time("Lost", LOST), productive] : []),
    {
      title: `Timeline, over ${duration(run.elapsed)}`, style: "wide", cell: lane,
      by: (job) => job.attempts[0]?.span[1] ?? run.elapsed + 1,
    },
  ];
}

// A word that is a node's whole name picks that node, so that `n1` does not bring `n10`.
function matcher(query) {
  const nodeNames = new Set(run.nodes.map((node) => node.name));
  const tests = query.split(/\s+/).filter(Boolean).map((word) => {
    if (nodeNames.has(word)) return (job) => job.attempts.some((attempt) => attempt.nodes.includes(word));
    const wanted = word.toLowerCase();
    return (job) => (job.searched ??= searchable(job)).includes(wanted);
  });
  return (job) => tests.every((test) => test(job));
}

function searchable(job) {
  const attempts = job.attempts.flatMap((attempt) => [attempt.id, attempt.fault, attempt.evidence, ...attempt.nodes]);
  return [job.name, job.phase, job.reason, ...attempts].join("\n").toLowerCase();
}

function jobsSection() {
  const retried = (job) => job.attempts.length > 1;
  const rank = (job) => 2 * PHASES.indexOf(job.phase) - retried(job);
  const jobs = [...run.jobs].sort((a, b) => rank(a) - rank(b));
  const kinds = [["all", () => true], ...PHASES.map((phase) => [phase, (job) => job.phase === phase]), ["retried", retried]];
  const { element, show } = table(jobColumns(), toggleDetail);
  let chosen = jobs;

  const update = () => show(chosen.filter(matcher(jobFilter.value)));
  const buttons = kinds.flatMap(([name, test]) => {
    const some = jobs.filter(test);
    const click = (event) => {
      chosen = some;
      for (const button of buttons) button.setAttribute("aria-pressed", button === event.currentTarget);
      update();
    };
    const wanted = name === "all" || (some.length > 0 && some.length < jobs.length);
    return wanted ? [html("button", { "aria-pressed": name === "all", click }, `${name} ${count(some.length)}`)] : [];
  });
  jobFilter.addEventListener("input", update);
  update();

  const keys = Object.entries({ waiting: "wait", running: "work", lost: "lost", failed: "broke" });
  const tools = html("div", { class: "tools" }, jobFilter, buttons,
    legend(keys.map(([label, kind]) => key(label, { class: kind }))));
  return section("jobs", "Jobs", html("div", { class: "card" }, tools, element));
}
