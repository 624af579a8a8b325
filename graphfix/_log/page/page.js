;(() => {
  "use strict";
  const CHARACTER = 7; // the width of one character of a label, in pixels
  const articles = [...document.querySelectorAll("article")];
  const groups = [...document.querySelectorAll("section")]; // of like remarks, which share a rule and an outcome
  const filters = [...document.querySelectorAll("select")];

  function filter() {
    let shown = 0;
    for (const group of groups) {
      group.hidden = filters.some(({ id, value }) => value && group.dataset[id] !== value);
      shown += group.hidden ? 0 : Number(group.dataset.count);
    }
    document.getElementById("shown").textContent = `${shown} of ${articles.length} shown`;
  }

  // Text goes in through textContent only, so no name is ever parsed as markup.
  function add(parent, tag, attributes, text = "") {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
    return parent.appendChild(element);
  }

  function layOut({ nodes, edges }) {
    const graph = new dagre.graphlib.Graph();
    graph.setGraph({ nodesep: 14, ranksep: 22, edgesep: 8, marginx: 4, marginy: 4 });
    nodes.forEach((node, index) => {
      const width = Math.max(node.op.length, node.detail.length * 0.88) * CHARACTER + 18;
      graph.setNode(String(index), { ...node, width, height: node.detail ? 36 : 24 });
    });
    for (const [from, to] of edges) graph.setEdge(String(from), String(to), {});
    dagre.layout(graph);
    return graph;
  }

  function draw(figure) {
    const graph = layOut(JSON.parse(figure.dataset.graph));
    const bends = graph.edges().flatMap((edge) => graph.edge(edge).points.map(({ x }) => x)); // may lie outside
    const left = Math.min(4, ...bends) - 4;
    const width = Math.max(graph.graph().width - 4, ...bends) + 4 - left;
    const height = graph.graph().height;
    const svg = add(figure, "svg", { width, height, viewBox: `${left} 0 ${width} ${height}`, role: "img" });
    for (const edge of graph.edges()) {
      const points = graph.edge(edge).points;
      const [from, tip] = points.slice(-2);
      const angle = (Math.atan2(tip.y - from.y, tip.x - from.x) * 180) / Math.PI;
      add(svg, "polyline", { points: points.map(({ x, y }) => `${x},${y}`).join(" ") });
      add(svg, "polygon", { points: "0,0 -7,3 -7,-3", transform: `translate(${tip.x} ${tip.y}) rotate(${angle})` });
    }
    for (const key of graph.nodes()) {
      const { x, y, width, height, op, detail, name, role } = graph.node(key);
      const group = add(svg, "g", { "data-role": role, transform: `translate(${x} ${y})` });
      add(group, "title", {}, name);
      add(group, "rect", { x: -width / 2, y: -height / 2, width, height, rx: 5 });
      add(group, "text", { y: detail ? -2 : 4 }, op);
      add(group, "text", { y: 12, class: "detail" }, detail);
    }
  }

  // Layout is the costly part, so a drawing is made only when it is about to be seen.
  const watcher = new IntersectionObserver(
    (entries) => {
      for (const { target, isIntersecting } of entries) {
        if (!isIntersecting) continue;
        watcher.unobserve(target);
        for (const figure of target.querySelectorAll("figure")) {
          try {
            draw(figure);
          } catch {
            figure.append("The log's drawing is malformed.");
          }
        }
      }
    },
    { rootMargin: "600px" },
  );
  for (const article of articles) watcher.observe(article);
  for (const select of filters) select.addEventListener("change", filter);
  if (filters.length) filter();
})();
