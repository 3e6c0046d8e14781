import type { ComponentChildren } from "preact";
import { Legend, Stack } from "../components/Bars";
import { Code } from "../components/Code";
import { Card, Prose, Stat, Warnings } from "../components/Layout";
import { figure, Table, type Column } from "../components/Table";
import { bytes, percent, signed, time } from "../lib/format";
import { largest } from "../lib/math";
import type { Change, ChangedLine, Diff, Measure, Pace } from "../payload";

const LEGEND = [
  { label: "faster", tone: "good" },
  { label: "slower", tone: "bad" },
  { label: "within noise", tone: "other" },
];

const STATUS_TONES = { added: "bad", removed: "good", edited: "" };

function sourceOf({ source, was, worker, whole_run }: ChangedLine) {
  return (
    <>
      {worker && <span class="badge">worker</span>}
      {whole_run && (
        <span class="badge" title="Its time after warm-up, divided by the steps in that time">
          whole run, per step
        </span>
      )}
      {source && <Code text={source} />}
      {was && (
        <del class="clip" title={was}>
          {was}
        </del>
      )}
    </>
  );
}

function toneOf({ delta, significant }: Change): string {
  if (!delta || significant === false) return "other";
  return delta > 0 ? "bad" : "good";
}

interface Props<Row> {
  title: string;
  rows: Row[];
  format?: (value: Measure) => string;
  source?: (row: Row) => ComponentChildren;
}

function Changes<Row extends Change>({ title, rows, format = time, source }: Props<Row>) {
  if (!rows.length) return null;
  const isTime = format === time;
  const id = title.toLowerCase().split(/\W/)[0]!;
  const max = largest(rows, ({ delta }) => Math.abs(delta ?? 0));
  const half = (row: Row, sign: number) => {
    const value = Math.max(0, sign * (row.delta ?? 0));
    return (
      <Stack parts={[{ label: "change", tone: toneOf(row), value }]} max={max} format={format} />
    );
  };
  const name = (row: Row) => (
    <>
      {row.status && <span class={`badge ${STATUS_TONES[row.status]}`}>{row.status}</span>}
      <code title={row.name}>{row.name}</code>
    </>
  );
  const columns: Column<Row>[] = [
    { title: "Name", class: source ? "" : "wide", value: (row) => row.name, cell: name },
    ...(source ? [{ title: "Source", class: "wide", cell: source }] : []),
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
    <Card
      title={isTime ? `${title} per step` : title}
      note={isTime ? <Legend parts={LEGEND} /> : "each run's highest point, not per step"}
    >
      <Table id={id} rows={rows} columns={columns} sort={id} limit={12} />
    </Card>
  );
}

function PaceStat({ label, pace }: { label: string; pace: Pace }) {
  const noise = pace.noise === null ? "" : `, noise ±${percent(pace.noise, 1)}`;
  return (
    <Stat
      label={label}
      value={signed(pace.change, (fraction) => percent(fraction, 1))}
      note={`${time(pace.before_ms)} → ${time(pace.after_ms)}${noise}`}
    />
  );
}

export function DiffView({ diff }: { diff: Diff }) {
  const measure = diff.measure === "device" ? "GPU time" : "host time";
  return (
    <div class="column">
      <div class="lead">
        <h1>
          <Prose text={diff.verdict} />
        </h1>
        <dl class="stats">
          <PaceStat label="Median step" pace={diff.step} />
          <PaceStat label="All time after warm-up, per step" pace={diff.total} />
        </dl>
      </div>
      <Warnings warnings={diff.warnings} />
      <Changes title="Phases, host time" rows={diff.phases} />
      <Changes title={`Lines, ${measure}`} rows={diff.lines} source={sourceOf} />
      <Changes title={`Modules, ${measure}`} rows={diff.modules} />
      <Changes title="Kernels, GPU time" rows={diff.kernels} />
      <Changes title="Peak tensor memory" rows={diff.memory} format={bytes} />
    </div>
  );
}
