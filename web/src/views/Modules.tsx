import { useMemo } from "preact/hooks";
import { Choice, Search, Switch } from "../components/Controls";
import { Empty } from "../components/Layout";
import { LineLink } from "../components/LineLink";
import { figure, heat, Table, type Column } from "../components/Table";
import { bytes, count, percent, time } from "../lib/format";
import { largest, matches } from "../lib/math";
import { adjust, usePlace, useToggled } from "../lib/place";
import type { Module } from "../payload";
import { atPeak, lineAt, pathBranches, perStep, useReport } from "../report";

const ROWS_AT_FIRST = 40;
const LIMIT = 300;
const MOST_INDENTS = 20;

interface Node extends Module {
  id: number;
  above: Node | null;
  children: Node[];
  depth: number;
  ms: number;
}

function grow(modules: Module[]): Node[] {
  const nodes: Node[] = [];
  for (const module of modules) {
    const above = module.parent === null ? null : nodes[module.parent]!;
    const ms = (module.forward_ms ?? 0) + (module.backward_ms ?? 0);
    nodes.push({
      ...module,
      id: nodes.length,
      above,
      children: [],
      depth: above ? above.depth + 1 : 0,
      ms,
    });
    above?.children.push(nodes.at(-1)!);
  }
  return nodes;
}

/** Opens level after level, the costliest branches first, until the tree about fills the window. */
function openAtFirst(nodes: Node[]): Set<Node> {
  const open = new Set<Node>();
  let rows = 0;
  for (const node of [...nodes].sort((a, b) => a.depth - b.depth || b.ms - a.ms)) {
    const fits = rows + node.children.length <= ROWS_AT_FIRST;
    if (node.above && !(open.has(node.above) && fits)) continue;
    open.add(node);
    rows += node.children.length;
  }
  return open;
}

function withAncestors(nodes: Node[]): Set<Node> {
  const all = new Set<Node>();
  for (let node of nodes as (Node | null)[])
    for (; node && !all.has(node); node = node.above) all.add(node);
  return all;
}

/** The tree's rows from top to bottom. */
function walk(roots: Node[], children: (node: Node) => Node[], sorted: (level: Node[]) => Node[]) {
  const rows: Node[] = [];
  const pending = sorted(roots).toReversed();
  for (let node; (node = pending.pop());) {
    rows.push(node);
    for (const child of sorted(children(node)).toReversed()) pending.push(child);
  }
  return rows;
}

function Listing() {
  const report = useReport();
  const { q: query, layout, open: opened, innermost } = usePlace().params;
  const flat = layout === "flat";
  const nodes = useMemo(() => grow(report.modules), [report]);
  const atFirst = useMemo(() => openAtFirst(nodes), [nodes]);
  const [toggled, toggle] = useToggled("toggled");
  const isOpen = (node: Node) =>
    toggled.has(node.id) !== (opened ? opened === "all" : atFirst.has(node));
  const listed = flat && innermost ? nodes.filter((node) => !node.children.length) : nodes;
  const hits = listed.filter((node) => !query || matches(query, node.path, node.class));
  const [found, kept] = [new Set(query ? hits : []), withAncestors(hits)];

  const name = (node: Node) => {
    const text = flat ? node.path : node.name;
    const label = found.has(node) && !flat ? <mark>{text}</mark> : text;
    const depth = flat ? 0 : Math.min(node.depth, MOST_INDENTS);
    return (
      <span class={flat ? "branch flat" : "branch"} style={{ "--depth": depth }} title={node.path}>
        {node.children.length > 0 && !query && !flat ? (
          <button aria-expanded={isOpen(node)} onClick={() => toggle(node.id)}>
            {label}
          </button>
        ) : (
          <span>{label}</span>
        )}
        {node.class !== text && <small>{node.class}</small>}
      </span>
    );
  };
  const max = largest(listed, (node) => Math.max(node.forward_ms ?? 0, node.backward_ms ?? 0));
  const share = (ms: number | null) => percent(ms, report.steps.mean_ms);
  const columns: Column<Node>[] = [
    { title: "Module", class: "wide", cell: name, value: (node) => node.path },
    { title: "Costliest line", cell: (node) => <LineLink line={lineAt(report, node.line)} /> },
    figure("Calls", (node) => node.calls || null, count),
    heat("Forward", listed, (node) => node.forward_ms, time, "forward", max),
    heat("Backward", listed, (node) => node.backward_ms, time, "backward", max),
    figure("Share", (node) => node.ms, share),
    heat("Device", listed, (node) => node.device_ms, time, "device"),
    figure("Critical", (node) => (pathBranches(report) ? node.critical_ms : null), time),
    heat(atPeak(report), listed, (node) => node.peak_bytes, bytes, "memory"),
  ];
  const wanted = (level: Node[]) => level.filter((node) => kept.has(node));
  const roots = wanted(nodes.filter((node) => !node.above));
  const below = (node: Node) => (query || isOpen(node) ? wanted(node.children) : []);
  const openAll = (open: string) => () => adjust({ open, toggled: undefined });

  return (
    <div class="column">
      <div class="toolbar">
        <Choice
          label="Layout"
          options={["tree", "flat"]}
          value={flat ? "flat" : "tree"}
          onChange={(layout) => adjust({ layout })}
        />
        {flat ? (
          <Switch param="innermost">Innermost only</Switch>
        ) : (
          <>
            <button onClick={openAll("all")}>Expand all</button>
            <button onClick={openAll("none")}>Collapse all</button>
          </>
        )}
        <Search label="Search modules" matches={hits} />
        <span class="note">{perStep(report)}, children included</span>
      </div>
      <div class="card">
        <Table
          id="modules"
          rows={listed}
          columns={columns}
          sort="sort"
          sortedBy={flat ? (report.device_bound ? "Device" : "Share") : undefined}
          arrange={(sorted) => (flat ? sorted(hits) : walk(roots, below, sorted))}
          limit={LIMIT}
        />
      </div>
    </div>
  );
}

export function Modules() {
  const report = useReport();
  if (report.modules.length) return <Listing />;
  return (
    <Empty title="No modules">
      {report.imported ? (
        <>
          This trace names no modules. Record with <code>torchblame run train.py</code>, or give
          torch.profiler <code>with_stack=True</code>.
        </>
      ) : (
        <>
          No <code>nn.Module</code> was called in the recorded steps, or stacks were off. Call the
          model as <code>model(x)</code>, and record without <code>--no-stacks</code>.
        </>
      )}
    </Empty>
  );
}
