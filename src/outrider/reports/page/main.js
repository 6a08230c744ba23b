// A survey is about its nodes, so there they come before the jobs.

const grid = (figures) => html("div", { class: "grid" }, figures);
const charts = run.charts.map(bandwidthChart).filter(Boolean);
const nodes = run.nodes.length > 0 && section("nodes", "Nodes", nodeTable());
const metrics = run.gauges.length > 0 && section("metrics", "Metrics", metricTable());

fill(document.querySelector("main"), {}, run.maps.length
  ? [section("survey", "Survey", grid([...run.maps.map(heatMap), ...charts])), nodes, jobsSection(), metrics]
  : [jobsSection(), nodes, charts.length > 0 && section("bandwidth", "Bandwidth", grid(charts)), metrics]);
