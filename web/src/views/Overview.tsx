import { Legend, Split, Stack, type Part } from "../components/Bars";
import { FindingNote } from "../components/FindingNote";
import { Card, Prose, Stat, Warnings } from "../components/Layout";
import { LineLink, LineText } from "../components/LineLink";
import { Link } from "../components/Link";
import { figure, heat, Table, type Column } from "../components/Table";
import { bytes, count, percent, time } from "../lib/format";
import { largest, measured } from "../lib/math";
import type { Line, Measure, Named } from "../payload";
import { about, perStep, placeOf, useReport } from "../report";
import { MemoryHistory, StepHistory } from "./History";
import { Failure } from "./Memory";
import { Stalls } from "./Stalls";
import { WholeRunSummary } from "./WholeRun";

const TOP = 12;
const TOP_BESIDE = 4;

function Stats() {
  const report = useReport();
  const { steps, memory, ranks } = report;
  return (
    <dl class="stats">
      {report.per === "step" ? (
        <>
          <Stat label="Median step" value={time(steps.median_ms)} />
          <Stat
            label="Steps"
            value={count(steps.seen)}
            note={`${count(steps.recorded)} recorded`}
          />
        </>
      ) : (
        <Stat label="Trace" value={time(steps.mean_ms)} note="no steps marked" />
      )}
      {report.device_busy !== null && (
        <Stat label="GPU busy" value={percent(report.device_busy, 1)} />
      )}
      {memory.slice(0, 1).map(({ device, peak, run_peak_bytes }) => (
        <Stat label="Peak memory" value={bytes(peak?.bytes ?? run_peak_bytes)} note={device} />
      ))}
      {ranks.length > 1 && <Stat label="Ranks" value={count(ranks.length)} />}
    </dl>
  );
}

function Phases() {
  const report = useReport();
  const parts = (key: "ms" | "device_ms") =>
    report.phases.map((phase) => ({ label: phase.name, tone: phase.name, value: phase[key] }));
  const { imported, per } = report;
  const remark = per === "trace" ? "" : imported ? ", with the time around steps" : ", as recorded";
  const onDevice = report.phases.some((phase) => phase.device_ms);
  if (!report.phases.some(({ name, ms }) => ms && name !== "other")) return null;
  return (
    <Card title="Phases" note={`${time(report.steps.mean_ms)} ${perStep(report)}${remark}`}>
      {onDevice && <h3>Host</h3>}
      <Split parts={parts("ms")} format={time} />
      {onDevice && <h3>Device</h3>}
      {onDevice && <Split parts={parts("device_ms")} format={time} />}
    </Card>
  );
}

function hostParts(line: Line): Part[] {
  return [
    { label: "forward", tone: "forward", value: line.op_ms },
    { label: "backward", tone: "backward", value: line.backward_ms },
    { label: "Python", tone: "python", value: line.python_ms },
  ];
}

function TopLines() {
  const report = useReport();
  const costly = report.lines.filter((line) => line.total_ms || line.device_ms);
  // Workers and other threads run beside the step, so their time is no share of it.
  const inLoop = costly.filter((line) => !line.beside).slice(0, TOP);
  const beside = costly.slice(0, TOP + TOP_BESIDE).filter((line) => line.beside);
  const lines = [...inLoop, ...beside.slice(0, TOP_BESIDE)];
  if (!lines.length) return <TopNames />;
  const max = largest(lines, (line) => line.total_ms);
  const share = (line: Line) =>
    line.beside
      ? ""
      : percent(report.device_bound ? line.device_ms : line.total_ms, report.steps.mean_ms);
  const columns: Column<Line>[] = [
    { title: "Line", cell: (line) => <LineLink line={line} /> },
    { title: "Source", class: "wide", cell: (line) => <LineText line={line} /> },
    {
      title: "",
      class: "bars",
      cell: (line) => <Stack parts={hostParts(line)} max={max} format={time} />,
    },
    {
      title: measured(lines, (line) => line.device_ms) ? "Host" : "Time",
      class: "figure",
      cell: (line) => about(line) + time(line.total_ms),
    },
    heat("Device", lines, (line) => line.device_ms, time, "device"),
    { title: "Share", class: "figure quiet", cell: share },
  ];
  return (
    <Card title="Top lines" note={<Legend parts={hostParts(lines[0]!)} />}>
      <Table rows={lines} columns={columns} target={(line) => placeOf(report, line)} />
      <Unblamed />
    </Card>
  );
}

function Unblamed() {
  const { unblamed, steps } = useReport();
  const amount = (ms: Measure) => `${time(ms)} (${percent(ms, steps.mean_ms)})`;
  const parts = unblamed.flatMap(({ name, ms, device_ms }) => [
    ...(ms! > 0.0005 * steps.mean_ms! ? [`${name.replace(/^\((.*)\)$/, "$1")} ${amount(ms)}`] : []),
    ...(device_ms ? [`kernels ${amount(device_ms)}`] : []),
  ]);
  return parts.length ? <p class="nothing note">On no line: {parts.join(", ")}</p> : null;
}

/** Stands in for the top lines where there are no stacks. */
function TopNames() {
  const report = useReport();
  const onDevice = report.kernels.length > 0;
  const ops = report.ops.map((op) => ({ ...op, ms: op.self_ms }));
  const rows: Named[] = (onDevice ? report.kernels : ops).slice(0, TOP);
  if (!rows.length) return null;
  const all = { view: "operators", params: { show: onDevice ? "kernels" : undefined } };
  const columns: Column<Named>[] = [
    { title: "Name", class: "wide", cell: ({ name }) => <code title={name}>{name}</code> },
    figure("Calls", (row) => row.calls, count),
    heat("Time", rows, (row) => row.ms, time, onDevice ? "device" : "forward"),
  ];
  return (
    <Card title={onDevice ? "Top kernels" : "Top operators"} note={<Link to={all}>See all</Link>}>
      <Table rows={rows} columns={columns} />
    </Card>
  );
}

export function Overview() {
  const report = useReport();
  const [first = "", ...rest] = report.verdict.split(/(?<=\.) (?=[A-Z])/);
  return (
    <div class="column">
      <div class="lead">
        <div>
          <h1>
            <Prose text={first} />
          </h1>
          {rest.length > 0 && (
            <p>
              <Prose text={rest.join(" ")} />
            </p>
          )}
          {report.remarks.length > 0 && <p class="remarks">{report.remarks.join(" ")}</p>}
        </div>
        <Stats />
      </div>
      {report.memory.map((memory) => (
        <Failure memory={memory} />
      ))}
      <Stalls />
      <Warnings warnings={report.warnings} />
      <WholeRunSummary />
      {report.findings.length > 0 && (
        <Card title="Findings" note="largest share of the run first">
          {report.findings.map((finding) => (
            <FindingNote finding={finding} linked />
          ))}
        </Card>
      )}
      <Phases />
      <TopLines />
      <div class="pair">
        <StepHistory />
        <MemoryHistory />
      </div>
    </div>
  );
}
