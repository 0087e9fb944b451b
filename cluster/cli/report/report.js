(() => {
  "use strict";
  const { runs, differences } = JSON.parse(document.getElementById("data").textContent);
  const main = document.querySelector("main");
  const charts = [];
  const isOne = runs.length === 1;

  // Children that are strings become text nodes, so nothing from a record is ever markup.
  function element(tag, properties = {}, ...children) {
    const [name, ...classes] = tag.split(".");
    const made = Object.assign(document.createElement(name), properties);
    made.classList.add(...classes);
    made.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
    return made;
  }
  const node = (tag, ...children) => element(tag, {}, children);
  const paint = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
  const seriesOf = (run) => `series-${runs.indexOf(run) % 8}`;
  const swatch = (name, kind = "") => element(`span.swatch${kind}`, { style: `background: var(--${name})` });
  const whole = (value) => (value == null ? "-" : value.toLocaleString("en"));
  const percent = (share) => `${(100 * share).toFixed(1)}%`;
  const moment = (time) => new Date(1000 * time).toLocaleString("sv");
  const pill = (run) => node(`span.pill.${run.status}`, run.status);
  const section = (title, ...body) => node("section", node("h2", title), body);

  function number(value, digits = 5) {
    if (typeof value === "string") return value;
    const size = Math.abs(value);
    if (size >= 1e9 || (size > 0 && size < 1e-4)) return Number(value.toPrecision(digits)).toExponential();
    return value.toLocaleString("en", { maximumSignificantDigits: size >= 1e4 ? 9 : digits });
  }

  function table(head, rows, kind = "") {
    const row = (tag) => (cells) => node("tr", cells.map((cell) => node(tag, cell)));
    return node(`table${kind}`, head && row("th")(head), rows.map(row("td")));
  }

  function header(run) {
    const [restarts, checkpoints] = run.counts;
    const hosts = run.attempts.findLast((attempt) => attempt.hosts)?.hosts;
    const facts = [run.program, run.jobs.length > 0 && `started ${moment(run.jobs[0][0])}`,
      run.commit && `commit ${run.commit.replace(/^(\w{10})\w*/, "$1")}`];
    const tiles = { Step: whole(run.step), "Wall time": run.wall, Goodput: percent(run.goodput),
      Restarts: whole(restarts), Checkpoints: whole(checkpoints), Hosts: whole(hosts) };
    return [
      node("div.row", node("h1", run.label), pill(run)),
      node("p.dim", facts.filter(Boolean).join(" · ")),
      node("div.tiles", Object.entries(tiles).map(([label, value]) =>
        node("div.card", node("span.dim", label), node("b", value)))),
    ];
  }

  function comparison() {
    const head = ["Run", "Status", "Step", "Wall time", "Goodput", "Restarts", ...differences.map(([name]) => name)];
    const rows = runs.map((run, at) => [
      [swatch(seriesOf(run)), run.label], pill(run), whole(run.step), run.wall, percent(run.goodput),
      whole(run.counts[0]), ...differences.map(([, values]) => values[at]),
    ]);
    return [node("h1", `${runs.length} runs`), section("Side by side", node("div.card.scrolls", table(head, rows)))];
  }

  function drawMarks(plot, curves) {
    const { ctx, bbox } = plot;
    const bottom = bbox.top + bbox.height, unit = devicePixelRatio;
    const lines = (steps, colour, from, to, dash = []) => {
      ctx.beginPath();
      for (const step of steps.filter((each) => each >= plot.scales.x.min && each <= plot.scales.x.max)) {
        const x = Math.round(plot.valToPos(step, "x", true));
        ctx.moveTo(x, from);
        ctx.lineTo(x, to);
      }
      Object.assign(ctx, { strokeStyle: paint(colour), lineWidth: 1.5 * unit });
      ctx.setLineDash(dash);
      ctx.stroke();
    };
    ctx.save();
    for (const { run, steps, values } of curves) {
      const restarts = run.restarts.map((each) => each.restored_step ?? each.step).filter((step) => step != null);
      lines(run.saves, isOne ? "save" : seriesOf(run), bottom - 7 * unit, bottom);
      lines(restarts, isOne ? "bad" : seriesOf(run), bbox.top, bottom, [4 * unit, 4 * unit]);
      lines(steps.filter((_, at) => typeof values[at] === "string"), "warn", bbox.top, bbox.top + 10 * unit);
    }
    ctx.restore();
  }

  function chart(name) {
    const curves = runs.flatMap((run) => run.metrics.filter(([each]) => each === name)
      .map(([, steps, values]) => ({ run, steps, values })));
    const finite = (values) => values.map((value) => (typeof value === "string" ? null : value));
    const data = uPlot.join(curves.map(({ steps, values }) => [steps, finite(values)]));
    const [reading, holder] = [node("span.reading"), element("div", { style: "min-height: 210px" })];
    const isPositive = curves.every(({ values }) => values.every((value) => typeof value === "string" || value > 0));
    const logarithmic = element("input", { type: "checkbox", onchange: () => draw() });

    function read(index) {
      const step = index == null ? null : data[0][index];
      reading.replaceChildren(...curves.flatMap(({ run, steps, values }) => {
        const at = step == null ? steps.length - 1 : steps.findLastIndex((each) => each <= step);
        if (at < 0) return [];
        return isOne ? [`${number(values[at])} at step ${whole(steps[at])}`] : [swatch(seriesOf(run)), `${number(values[at])} `];
      }));
    }

    let plot;
    function draw() {
      const axis = { stroke: paint("dim"), font: "11px system-ui, sans-serif", ticks: { show: false },
        grid: { stroke: paint("line"), width: 1 } };
      const labels = (_, values) => values.map((value) => (value == null ? "" : number(value, 6)));
      const wholeSteps = [...Array(16).keys()].flatMap((power) => [1, 2, 5].map((each) => each * 10 ** power));
      plot?.destroy();
      plot = new uPlot({
        width: holder.clientWidth, height: 210, legend: { show: false }, padding: [10, 22, 0, 0],
        scales: { x: { time: false }, y: { distr: logarithmic.checked ? 3 : 1 } },
        axes: [{ ...axis, size: 26, space: 70, incrs: wholeSteps, values: labels },
          { ...axis, values: labels, size: (_, texts) => 14 + 6.5 * Math.max(3, ...(texts ?? []).map((text) => text.length)) }],
        series: [{}, ...curves.map(({ run }) => ({ stroke: paint(seriesOf(run)), width: 1.5 }))],
        cursor: { y: false },
        hooks: { draw: [(drawn) => drawMarks(drawn, curves)], setCursor: [(moved) => read(moved.cursor.idx)] },
      }, data, holder);
      read(null);
    }
    charts.push(draw);
    const toggle = isPositive && node("label.push", logarithmic, " log");
    return node("div.card.chart", node("div.row", node("h3", name), reading, toggle), holder);
  }

  function metrics() {
    const names = [...new Set(runs.flatMap((run) => run.metrics.map(([name]) => name)))];
    if (!names.length) return section("Metrics", node("p.card.dim", "None yet. A program gives them with worker.report(step, loss=loss)."));
    const hasGaps = runs.some((run) => run.metrics.some(([, , values]) => values.some((value) => typeof value === "string")));
    const keys = [["save", "save"], [isOne ? "bad" : "dim", "restart"], ...(hasGaps ? [["warn", "not finite"]] : [])];
    const title = node("div.row", "Metrics", node("span.push"),
      keys.map(([colour, text]) => node("span.key", swatch(colour, ".tick"), text)), node("span.key", "drag to zoom"));
    return section(title, node("div.grid", names.map(chart)));
  }

  function timeline(run) {
    // The time between jobs takes no room, or a run that is resumed next week would be invisible.
    const elapsed = (time) => run.jobs.reduce((sum, [start, end]) => sum + Math.max(Math.min(time, end) - start, 0), 0);
    const at = (time) => (100 * elapsed(time)) / (elapsed(Infinity) || 1);
    const mark = (tag, time, title) => element(tag, { title, style: `left: ${at(time)}%` });
    const bar = (tag, start, end, title, style = "", text = "") =>
      element(tag, { title, style: `left: ${at(start)}%; width: ${at(end) - at(start)}%; ${style}` }, text);
    const names = Object.fromEntries(run.uses.map(([key, name]) => [key, name]));
    const lanes = [["time use", [
      run.band.map(([use, start, end]) => bar("div", start, end, `${names[use]}, from ${moment(start)}`, `background: var(--${use})`)),
      run.jobs.slice(1).map(([start]) => mark("div.seam", start, `resumed ${moment(start)}`)),
    ]]];
    const hosts = Math.max(0, ...run.attempts.map((attempt) => attempt.hosts));
    const each = Math.ceil(hosts / run.hostRows);
    for (let first = 0; first < hosts; first += each) {
      const last = Math.min(first + each, hosts) - 1;
      const isHere = (host) => host >= first && host <= last;
      const attempts = run.attempts.filter((attempt) => attempt.hosts > first);
      const faults = run.failures.filter(({ host, attempt }) =>
        (host == null ? attempts.some(({ number }) => number === attempt) : isHere(host)));
      const label = first === last ? `host ${first}` : `hosts ${first}-${last}`;
      lanes.push([run.slow.some(([host]) => isHere(host)) ? `${label} (slow)` : label, [
        attempts.map(({ number, ready, end, restored_step: step }) => {
          const text = `attempt ${number}${step ? `, from step ${whole(step)}` : ""}`;
          return bar("div.attempt", ready, end, `${text}: ${moment(ready)} to ${moment(end)}`, "", text);
        }),
        faults.map((fault) => mark("div.fault", fault.time, fault.cause)),
      ]]);
    }
    const ends = run.jobs.length > 0 &&
      node("div.row.dim", moment(run.jobs[0][0]), node("span.push", moment(run.jobs.at(-1)[1])));
    return section("Timeline", node("div.card",
      node("div.lanes", lanes.map(([label, bars]) => [node("span.dim", label), node("div.lane", bars)]), node("span"), ends),
      run.slow.map(([, text]) => node("p.legend.stopped", text))));
  }

  function goodput(run) {
    const total = run.uses.reduce((sum, [, , seconds]) => sum + seconds, 0) || 1;
    return section("Goodput", node("div.card",
      node("div.stack", run.uses.map(([key, name, seconds]) =>
        element("div", { title: name, style: `flex: ${seconds / total}; background: var(--${key})` }))),
      table(null, run.uses.map(([key, name, seconds, text]) => [[swatch(key), name], text, percent(seconds / total)]), ".shares")));
  }

  function failures(run) {
    const first = run.failures.find((failure) => failure.details);
    const items = run.failures.map((failure) => {
      const step = failure.step == null ? "" : `, after step ${whole(failure.step)}`;
      const text = [node("span.dim", `${moment(failure.time)}, attempt ${failure.attempt}${step}`), node("br"), failure.cause];
      if (!failure.details) return node("p", text);
      return element("details", { open: failure === first }, node("summary", text), node("pre", failure.details));
    });
    const left = run.counts[2] - items.length;
    if (left) items.splice(1, 0, node("p.dim", `${whole(left)} more, and then`));
    return section("Failures", node("div.card.scrolls", items.length ? items : node("p.dim", "None.")));
  }

  function checkpoints(run) {
    const rows = run.checkpoints.map(([name, time, ...rest]) => [name, moment(time), ...rest]).reverse();
    const body = rows.length ? table(["Name", "Saved", "Size", "Took"], rows) : node("p.dim", "None.");
    return section("Checkpoints", node("div.card.scrolls", body));
  }

  function details(run) {
    const versions = Object.entries(run.versions).map((pair) => pair.join(" ")).join(" · ");
    return [
      timeline(run),
      node("div.grid", goodput(run), failures(run)),
      node("div.grid", checkpoints(run), section("Launch file", node("div.card.scrolls", node("pre", run.launch)))),
      node("footer", versions),
    ];
  }

  const titled = (run) => [element("div.row", { style: "margin-top: 40px" }, node("h1", run.label), pill(run)), details(run)];
  main.append(node("div", isOne ? header(runs[0]) : comparison(), metrics(), isOne ? details(runs[0]) : runs.map(titled)));
  const drawAll = () => charts.forEach((draw) => draw());
  let width = main.clientWidth;
  drawAll();
  addEventListener("resize", () => width !== (width = main.clientWidth) && drawAll());
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
})();
