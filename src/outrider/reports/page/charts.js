// Bandwidth curves, and metrics against their limits.

const SERIES = ["#3b7ddd", "#e0842b", "#2a9d75", "#b45fd1", "#d6506b", "#8a8f2a"];

function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(size) / 10));
  return `${number(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function roundStep(rough) {
  const magnitude = 10 ** Math.floor(Math.log10(rough));
  return magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude >= rough);
}

function bandwidthChart(chart) {
  const [width, height, left, right, top, bottom] = [500, 262, 38, 476, 10, 238];
  const curves = chart.curves.map(([index, odd, points]) =>
    ({ job: run.jobs[index], odd, points: points.filter(([size]) => size > 0) }));
  const points = curves.flatMap((curve) => curve.points);
  if (!points.length) return null;
  const powers = points.map(([size]) => Math.log2(size));
  const low = Math.floor(least(powers));
  const high = Math.max(low + 1, Math.ceil(most(powers)));
  const peak = Math.max(1e-3, most(points.map(([, value]) => value)));
  const step = roundStep(peak / 5);
  const rules = Math.ceil(peak / step);
  const x = (size) => left + ((right - left) * (Math.log2(size) - low)) / (high - low);
  const y = (value) => bottom - ((bottom - top) * value) / (rules * step);

  const axes = [];
  for (let rule = 0; rule <= rules; rule++) {
    const level = y(rule * step);
    axes.push(svg("line", { class: "rule", x1: left, x2: right, y1: level, y2: level }));
    axes.push(svg("text", { x: left - 6, y: level + 4, "text-anchor": "end" }, number(rule * step)));
  }
  for (let power = high; power >= low; power -= Math.ceil((high - low) / 6)) {
    axes.push(svg("text", { x: x(2 ** power), y: height - 6, "text-anchor": "middle" }, bytes(2 ** power)));
  }

  const crowd = curves.length > SERIES.length || curves.some((curve) => curve.odd);
  for (const [index, curve] of curves.entries()) {
    curve.line = svg("path", {
      class: curve.odd ? "curve odd" : "curve",
      style: crowd ? null : `--series:${SERIES[index]}`,
      d: curve.points.map(([size, value], at) => `${at ? "L" : "M"}${x(size)} ${y(value)}`).join("") + "h0",
    });
  }
  const drawing = svg("svg", { class: crowd ? "crowd" : null, width: 640, viewBox: `0 0 ${width} ${height}`, role: "img" },
    axes, curves.map((curve) => curve.line));
  const choose = (chosen) => curves.forEach((curve) => curve.line.classList.toggle("chosen", curve === chosen));
  withTip(drawing, (atX, atY) => {
    let nearest = { distance: 30 };
    for (const curve of curves) {
      for (const [size, value] of curve.points) {
        const distance = Math.hypot(x(size) - atX, y(value) - atY);
        if (distance < nearest.distance) nearest = { distance, curve, size, value };
      }
    }
    choose(nearest.curve);
    return nearest.curve && `${nearest.curve.job.name}\n${number(nearest.value)} GB/s at ${bytes(nearest.size)}`;
  }, choose);

  const odd = curves.filter((curve) => curve.odd).length;
  const keys = crowd
    ? [
        odd < curves.length && key(`${count(curves.length - odd)} as usual`, { class: "work" }),
        odd > 0 && key(`${count(odd)} slow or failed`, { style: "background:var(--lost)" }),
        chart.count > curves.length && `${count(chart.count - curves.length)} more not drawn`,
      ]
    : curves.map((curve, index) => key(curve.job.name, { style: `background:${SERIES[index]}` }));
  return html("figure", { class: "card" },
    html("h3", {}, `${chart.title}: bus bandwidth in GB/s by message size`), drawing, legend(keys));
}

const isOutside = (gauge, value) => value < (gauge.min ?? -Infinity) || value > (gauge.max ?? Infinity);

// Each job is a dot on a line, and what the limits forbid is shaded.
function strip(gauge) {
  const [width, middle] = [360, 10];
  const ends = [0, gauge.values[0], gauge.values.at(-1), gauge.min, gauge.max].filter((value) => value != null);
  const [low, range] = [least(ends), most(ends) - least(ends) || 1];
  const x = (value) => Math.round(width * (0.04 + (0.9 * (value - low)) / range));
  const dots = (outside) => {
    const places = new Set(gauge.values.filter((value) => isOutside(gauge, value) === outside).map(x));
    const d = [...places].map((place) => `M${place} ${middle}h0`).join("");
    return d && svg("path", { class: outside ? "dots outside" : "dots", d });
  };
  const forbid = (limit, edge) => limit != null && [
    svg("rect", { class: "forbidden", x: Math.min(edge, x(limit)), width: Math.abs(edge - x(limit)), height: 2 * middle }),
    svg("line", { class: "limit", x1: x(limit), x2: x(limit), y2: 2 * middle }),
  ];
  const drawing = svg("svg", { width, viewBox: `0 0 ${width} ${2 * middle}`, role: "img" },
    svg("line", { class: "rule", x2: width, y1: middle, y2: middle }),
    forbid(gauge.min, 0), forbid(gauge.max, width), dots(false), dots(true));
  return withTip(drawing, (atX) => {
    const near = gauge.jobs.map((index) => run.jobs[index]).filter((job) => Math.abs(x(job.metrics[gauge.metric]) - atX) < 5);
    const lines = near.slice(0, 6).map((job) => `${job.name}: ${number(job.metrics[gauge.metric])}`);
    return lines.concat(near.length > 6 ? `and ${count(near.length - 6)} more` : []).join("\n");
  });
}

function metricTable() {
  for (const gauge of run.gauges) {
    gauge.values = gauge.jobs.map((index) => run.jobs[index].metrics[gauge.metric]).sort((a, b) => a - b);
    gauge.outside = gauge.values.filter((value) => isOutside(gauge, value)).length;
    gauge.owner = gauge.jobs.length === 1 ? run.jobs[gauge.jobs[0]].name : `${gauge.group} (${count(gauge.jobs.length)})`;
  }
  const range = ({ values }) => [...new Set([values[0], values.at(-1)].map((value) => number(value)))].join(" to ");
  const limits = ({ min, max }) =>
    [min != null && `≥ ${number(min)}`, max != null && `≤ ${number(max)}`].filter(Boolean).join(", ");
  const standing = (gauge) =>
    gauge.outside ? badge(`${count(gauge.outside)} outside`, "failed") : limits(gauge) && badge("within", "passed");
  const { element, show } = table([
    { title: "Metric", style: "name", by: (gauge) => gauge.metric, cell: (gauge) => gauge.metric },
    { title: "Jobs", by: (gauge) => gauge.owner, cell: (gauge) => gauge.owner },
    { title: "Value", style: "number", by: (gauge) => gauge.values[0], cell: range },
    { title: "Limit", style: "number", cell: limits },
    { title: "Standing", by: (gauge) => -gauge.outside, cell: standing },
    { title: "", style: "wide", cell: strip },
  ]);
  show([...run.gauges].sort((a, b) => (b.outside > 0) - (a.outside > 0)));
  return html("div", { class: "card" }, element);
}
