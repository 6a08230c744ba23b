// A survey's picture is part of its answer, so it follows the findings.

const grid = (figures) => html("div", { class: "grid" }, figures);
const maps = run.surveys.filter((survey) => survey.pairs.length).map(heatMap);
const surveyed = maps.length > 0;
const charts = run.charts.map(bandwidthChart).filter(Boolean);

if (surveyed) {
  const answer = document.getElementById("findings") ?? document.querySelector("header");
  answer.after(section("survey", "Survey", grid([...maps, ...charts])));
}
fill(document.querySelector("main"), {}, [
  jobsSection(),
  run.nodes.length > 0 && section("nodes", "Nodes", nodeTable()),
  !surveyed && charts.length > 0 && section("bandwidth", "Bandwidth", grid(charts)),
  run.gauges.length > 0 && section("metrics", "Metrics", metricTable()),
]);
