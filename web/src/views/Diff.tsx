import { Legend, Stack } from "../components/Bars";
import { Code } from "../components/Code";
import { Card, Prose, Stat, Warnings } from "../components/Layout";
import { figure, Table, type Column } from "../components/Table";
import { bytes, percent, signed, time } from "../lib/format";
import { largest } from "../lib/math";
import type { Change, Diff, Measure } from "../payload";

const LEGEND = [
  { label: "faster", tone: "good" },
  { label: "slower", tone: "bad" },
  { label: "within noise", tone: "other" },
];

function toneOf({ delta, significant }: Change): string {
  if (!delta || significant === false) return "other";
  return delta > 0 ? "bad" : "good";
}

interface Props<Row> {
  title: string;
  rows: Row[];
  format?: (value: Measure) => string;
  source?: (row: Row) => string;
}

function Changes<Row extends Change>({ title, rows, format = time, source }: Props<Row>) {
  if (!rows.length) return null;
  const max = largest(rows, ({ delta }) => Math.abs(delta ?? 0));
  const half = (row: Row, sign: number) => {
    const value = Math.max(0, sign * (row.delta ?? 0));
    return (
      <Stack parts={[{ label: "change", tone: toneOf(row), value }]} max={max} format={format} />
    );
  };
  const name = (row: Row) => (
    <>
      {row.status && (
        <span class={`badge ${row.status === "added" ? "bad" : "good"}`}>{row.status}</span>
      )}
      <code title={row.name}>{row.name}</code>
    </>
  );
  const columns: Column<Row>[] = [
    { title: "Name", class: source ? "" : "wide", value: (row) => row.name, cell: name },
    ...(source
      ? [{ title: "Source", class: "wide", cell: (row: Row) => <Code text={source(row)} /> }]
      : []),
    figure("Before", (row) => row.before, format),
    figure("After", (row) => row.after, format),
    {
      title: "Change",
      class: "figure",
      value: (row) => row.delta,
      cell: (row) => <span class={`change ${toneOf(row)}`}>{signed(row.delta, format)}</span>,
    },
    {
      title: "",
      class: "bars",
      cell: (row) => (
        <span class="diverging">
          {half(row, -1)}
          {half(row, 1)}
        </span>
      ),
    },
  ];
  return (
    <Card title={title} note={format === time && <Legend parts={LEGEND} />}>
      <Table rows={rows} columns={columns} sort={title.toLowerCase()} limit={12} />
    </Card>
  );
}

export function DiffView({ diff }: { diff: Diff }) {
  const { step } = diff;
  return (
    <div class="column">
      <div class="lead">
        <h1>
          <Prose text={diff.verdict} />
        </h1>
        <dl class="stats">
          <Stat label="Step before" value={time(step.before)} />
          <Stat label="Step after" value={time(step.after)} />
          <Stat
            label="Change"
            value={signed(step.fraction, (fraction) => percent(fraction, 1))}
            note={step.significant === false ? "within noise" : undefined}
          />
        </dl>
      </div>
      <Warnings warnings={diff.warnings} />
      <Changes title="Phases" rows={diff.phases} />
      <Changes title="Lines" rows={diff.lines} source={(row) => row.source} />
      <Changes title="Modules" rows={diff.modules} />
      <Changes title="Kernels" rows={diff.kernels} />
      <Changes title="Peak memory" rows={diff.memory} format={bytes} />
    </div>
  );
}
