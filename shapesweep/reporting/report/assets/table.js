// Trials as rows of range bars: the whole table, a page at a time, and a few examples for each failure.

const PAGE = 40;

function compareKeys(a, b) {
  if (!Array.isArray(a)) return a < b ? -1 : a > b ? 1 : 0;
  return a.reduce((order, item, index) => order || compareKeys(item, b[index]), 0);
}

function rangeBar(trial, axis, least, most) {
  const [low, opt, high] = trial.profile.map((point) => point[axis]);
  const percent = (size) => (100 * (size - least)) / (most - least);
  const placed = (className, size, text) => {
    const made = element("i", { className }, text);
    made.style.left = `${percent(size)}%`;
    return made;
  };
  const bar = placed("bar", low);
  bar.style.width = `${percent(high) - percent(low)}%`;
  const apart = new Map(trial.failed.map((point) => [Math.round(percent(point[axis]) / 6), point[axis]]));
  const failed = [...apart.values()].map((size) => placed("mark failed", size, "✕"));
  const track = element("div", { className: "track" }, bar, placed("mark", opt, "◆"), failed);
  const words = element("span", {}, low === high ? `${low}` : `${low} / ${opt} / ${high}`);
  words.style.width = `${3 * String(most).length + 4}ch`; // The same in every row, so that the bars line up.
  return element("div", { className: "range" }, track, words);
}

/** Each has a `name`, a `cell` and a `key` to sort by. Those that are `brief` also describe a failure's examples. */
function trialColumns(data) {
  const plain = (name, field, brief) => ({ name, brief, cell: (t) => t[field], key: (t) => t[field] });
  const numeric = (name, field, show) => ({
    name,
    cell: (t) => (t[field] === null ? "" : show(Number(t[field]))),
    key: (t) => Number(t[field] ?? -1),
    unused: data.trials.every((t) => t[field] === null),
  });
  const bars = data.axes.map((name, axis) => {
    const least = data.trials.reduce((size, t) => Math.min(size, t.profile[0][axis]), data.envelope.box[0][axis]);
    const most = data.trials.reduce((size, t) => Math.max(size, t.profile[2][axis]), data.envelope.box[1][axis]);
    const key = (t) => [0, 2, 1].map((end) => t.profile[end][axis]);
    return { name, brief: true, unused: least === most, key, cell: (t) => rangeBar(t, axis, least, most) };
  });
  const status = (t) => element("span", { className: "status" }, t.status, t.recommended && " ★", t.flaky && " (flaky)");
  return [
    { name: "status", brief: true, cell: status, key: (t) => [!t.recommended, data.statuses.indexOf(t.status)] },
    plain("precision", "precision", true),
    { ...plain("backend", "backend", true), unused: new Set(data.trials.map((t) => t.backend)).size < 2 },
    ...bars,
    { ...plain("cause", "cause"), unused: !data.trials.some((t) => t.cause) },
    {
      name: "shapes failed",
      cell: (t) => (t.shapes_tested ? `${t.shapes_failed} of ${t.shapes_tested}` : ""),
      key: (t) => [t.shapes_failed, t.shapes_tested],
      unused: !data.trials.some((t) => t.shapes_tested),
    },
    numeric("worst error", "worst_error", (error) => (error ? figure(error) : "0")),
    numeric("ms at opt", "latency_ms", figure),
    numeric("build s", "build_s", (seconds) => seconds.toFixed(2)),
  ].filter((column) => !column.unused);
}

function trialDetails(trial, width) {
  const facts = [
    ["Stage", trial.stage],
    ["Signal", trial.signal],
    ["Node", trial.node],
    ["Message", trial.message],
    ["Worst shape", trial.worst_shape],
    ["Engine", trial.engine_bytes && `${trial.engine_bytes.toLocaleString("en")} bytes`],
    ["Log", trial.log],
    ["Repeat it", addCopyButton(element("div", { className: "copyable" }, element("pre", {}, trial.command)))],
  ].filter(([, value]) => value);
  const list = element("dl", {}, facts.map(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
  return element("tr", { className: "details" }, element("td", { colSpan: width }, list));
}

function trialTable(columns, trials, header = (column) => element("th", {}, column.name)) {
  const row = (trial) => {
    const opener = element("button", { ariaExpanded: "false" }, trial.trial);
    const cells = [...columns.map((column) => column.cell(trial)), opener];
    const made = element("tr", { className: trial.status }, cells.map((cell) => element("td", {}, cell)));
    opener.onclick = () => {
      opener.ariaExpanded = String(opener.ariaExpanded === "false");
      if (opener.ariaExpanded === "true") made.after(trialDetails(trial, cells.length));
      else made.nextSibling.remove();
    };
    return made;
  };
  const head = element("tr", {}, columns.map(header), element("th", {}, "trial"));
  return element("table", {}, element("thead", {}, head), element("tbody", {}, trials.map(row)));
}

/** A few of a group's trials, above a few that work at the same precision. */
function showExamples(data, columns, place) {
  const spread = (list, most) => list.filter((_, index) => index % Math.ceil(list.length / most) === 0);
  const group = data.trials.filter((trial) => trial.group === Number(place.dataset.group));
  const alike = (trial) => trial.backend === group[0].backend && trial.precision === group[0].precision;
  const working = data.trials.filter((trial) => trial.group === null && alike(trial));
  working.sort((a, b) => b.recommended - a.recommended);
  const shown = [...spread(group.filter(alike), 6), ...working.slice(0, 4)];
  const key = working.length ? "Examples, then profiles that work" : "Examples";
  place.append(
    trialTable(columns.filter((column) => column.brief), shown),
    element("p", { className: "note" }, `${key}. A bar runs from min to max, ◆ is opt and ✕ is a shape that failed.`),
  );
}

function showTrials(data, columns, section) {
  const state = { words: [], status: 0, precision: 0, column: columns[0], sign: 1, page: 0 };
  const distinct = (field) => ["all", ...new Set(data.trials.map((trial) => trial[field]))];
  const filters = { status: distinct("status"), precision: distinct("precision") };
  const searched = ["trial", "backend", "precision", "status", "cause", "node", "message", "signal", "worst_shape"];
  const texts = data.trials.map((trial) => {
    const shapes = trial.command.match(/--min .* --precision /s)?.[0];
    return [...searched.map((field) => trial[field]), shapes].join(" ").toLowerCase();
  });
  const change = (changes) => {
    Object.assign(state, { page: 0 }, changes);
    draw();
  };
  const header = (column) => {
    const sorted = column === state.column;
    const onclick = () => change({ column, sign: sorted ? -state.sign : 1 });
    const ariaSort = sorted ? (state.sign > 0 ? "ascending" : "descending") : "none";
    return element("th", { ariaSort }, element("button", { onclick }, column.name));
  };
  function draw() {
    const kept = data.trials
      .filter((_, index) => state.words.every((word) => texts[index].includes(word)))
      .filter((trial) => Object.keys(filters).every((by) => !state[by] || trial[by] === filters[by][state[by]]))
      .map((trial) => [state.column.key(trial), trial])
      .sort((a, b) => state.sign * compareKeys(a[0], b[0]));
    const start = state.page * PAGE;
    const shown = kept.slice(start, start + PAGE).map(([, trial]) => trial);
    const turn = (words, step, disabled) =>
      element("button", { disabled, hidden: kept.length <= PAGE, onclick: () => change({ page: state.page + step }) }, words);
    section.querySelector(".scroll").replaceChildren(trialTable(columns, shown, header));
    section.querySelector(".pager").replaceChildren(
      element("span", {}, kept.length ? `${start + 1} to ${start + shown.length} of ${kept.length}` : "No trial matches."),
      turn("Previous", -1, !state.page),
      turn("Next", 1, start + PAGE >= kept.length),
    );
  }
  const search = element("input", { id: "trials-search", type: "search", placeholder: "cause, node, shape or id" });
  search.oninput = () => change({ words: search.value.toLowerCase().split(/\s+/) });
  const filter = (words, by) => labelled(words, choice(`trials-${by}`, filters[by], 0, (index) => change({ [by]: index })));
  section.querySelector(".controls").append(labelled("Find", search), filter("Status", "status"), filter("Precision", "precision"));
  section.hidden = false;
  draw();
}
