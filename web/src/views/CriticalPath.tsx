import { Split } from "../components/Bars";
import { Card, Empty } from "../components/Layout";
import { useLineColumns } from "../components/LineColumns";
import { Link } from "../components/Link";
import { figure, heat, Table, type Column } from "../components/Table";
import { percent, plural, time } from "../lib/format";
import { descending } from "../lib/math";
import type { Critical, Module } from "../payload";
import { pathBranches, perStep, useReport } from "../report";

const LANES: Record<string, [label: string, tone: string]> = {
  loop: ["the host's loop", "forward"],
  thread: ["other threads", "optimizer"],
  worker: ["DataLoader workers", "data"],
  device: ["GPU", "device"],
  comm: ["communication", "backward"],
};
const RANK_TONES = ["forward", "backward", "python", "device", "memory", "optimizer", "data"];

function Lanes({ critical }: { critical: Critical }) {
  const parts = critical.lanes.map(({ name, ms }) => {
    const [label, tone] = LANES[name] ?? [name, "other"];
    return { label, tone, value: ms };
  });
  return <Split parts={parts} format={time} />;
}

function ByRank({ critical }: { critical: Critical }) {
  if (useReport().ranks.length < 2) return null;
  const parts = critical.ranks.map(({ name, ms }, i) => ({
    label: `rank ${name}`,
    tone: RANK_TONES[i % RANK_TONES.length]!,
    value: ms,
  }));
  return (
    <>
      <h3>By rank</h3>
      <Split parts={parts} format={time} />
    </>
  );
}

function Lines({ critical }: { critical: Critical }) {
  const report = useReport();
  const all = report.lines.map((line, id) => ({ ...line, line: id }));
  const rows = descending(all, (row) => row.critical_ms).filter((row) => row.critical_ms);
  const { columns, target } = useLineColumns<(typeof rows)[number]>();
  if (!rows.length) return null;
  columns.push(
    figure("Loop", (row) => row.total_ms, time),
    figure("Device", (row) => row.device_ms, time),
    figure("Other threads", (row) => row.beside_ms, time),
    heat("On the path", rows, (row) => row.critical_ms, time, "bad"),
    { title: "Share", class: "figure quiet", cell: (row) => percent(row.critical_ms, critical.ms) },
  );
  return (
    <Card title="Lines on the path" note={perStep(report)}>
      <Table id="lines" rows={rows} columns={columns} target={target} limit={15} />
    </Card>
  );
}

function Modules() {
  const report = useReport();
  const rows = descending(report.modules, (row) => row.critical_ms).filter(
    (row) => row.critical_ms,
  );
  if (!rows.length) return null;
  const target = ({ path }: Module) => ({ view: "modules", params: { q: path } });
  const name = (row: Module) => (
    <Link class="where" to={target(row)}>
      {row.path}
    </Link>
  );
  const columns: Column<Module>[] = [
    { title: "Module", class: "wide", cell: name },
    heat("On the path", rows, (row) => row.critical_ms, time, "bad"),
  ];
  return (
    <Card title="Modules on the path" note={`${perStep(report)}, children included`}>
      <Table id="modules" rows={rows} columns={columns} target={target} limit={8} />
    </Card>
  );
}

/** The answer to `--what-if`. */
export function WhatIf() {
  const asked = useReport().critical?.what_if;
  const { columns, target } = useLineColumns<NonNullable<typeof asked>["lines"][number]>();
  if (!asked) return null;
  columns.push(
    { title: "Runs on", class: "quiet", cell: ({ lane }) => LANES[lane]?.[0] ?? lane },
    heat("On the path then", asked.lines, (row) => row.ms, time, "bad"),
  );
  return (
    <Card title={`What if ${asked.title}`}>
      <p>{asked.outcome}</p>
      <Table id="what-if" rows={asked.lines} columns={columns} target={target} />
    </Card>
  );
}

/** For the overview. */
export function CriticalSummary() {
  const critical = useReport().critical!;
  const note = (
    <>
      what the step waits for <Link to={{ view: "critical", params: {} }}>See all</Link>
    </>
  );
  return (
    <Card title="Critical path" note={note}>
      <Lanes critical={critical} />
    </Card>
  );
}

export function CriticalPath() {
  const report = useReport();
  const { critical } = report;
  if (!critical)
    return (
      <Empty title="No step to replay">
        The critical path needs a whole recorded step and, on a GPU, its kernels. Run for more
        steps, or record all of them with <code>--all-steps</code>.
      </Empty>
    );
  const note = (
    <>
      {time(critical.ms)}, from {plural(critical.steps, "replayed step")}
      {!!report.timeline?.critical.length && (
        <Link to={{ view: "timeline", params: { critical: "1" } }}>See it on the timeline</Link>
      )}
    </>
  );
  return (
    <div class="column">
      <WhatIf />
      <Card title="Critical path" note={note}>
        <Lanes critical={critical} />
        <ByRank critical={critical} />
        <p class="note aside">
          {pathBranches(report)
            ? "The chain of work that the step waits for. Speeding up anything else saves nothing."
            : "The step waits for nothing but the loop's own thread, so all of its time is here."}{" "}
          For the step's time after a change, use{" "}
          <code>torchblame report --what-if train.py:12=0.5</code>.
        </p>
      </Card>
      <Lines critical={critical} />
      <Modules />
    </div>
  );
}
