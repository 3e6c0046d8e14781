import { useMemo } from "preact/hooks";
import { Legend, Split } from "../components/Bars";
import { Chart, type Series } from "../components/Chart";
import { Choice } from "../components/Controls";
import { FindingNote } from "../components/FindingNote";
import { Card, Empty } from "../components/Layout";
import { LineLink, LineText } from "../components/LineLink";
import { figure, heat, Table, type Column } from "../components/Table";
import { bytes, count, percent, time } from "../lib/format";
import { adjust, usePlace } from "../lib/place";
import type { DeviceMemory, Snapshot } from "../payload";
import { lineAt, placeOf, useReport } from "../report";
import { MemoryHistory } from "./History";

const TONES: Record<string, string> = {
  parameters: "forward",
  gradients: "backward",
  "optimizer state": "optimizer",
  activations: "memory",
};

const ofRank = (rank: number | null) => (rank === null ? "" : ` of rank ${rank}`);

export function Failure({ memory: { device, failure, host } }: { memory: DeviceMemory }) {
  const line = lineAt(useReport(), failure?.line);
  if (!failure && host?.killed)
    return (
      <article class="finding failure">
        <b>Killed, most likely for memory.</b> {host.summary}
      </article>
    );
  if (!failure) return null;
  const { rank, step, requested_bytes, live } = failure;
  return (
    <article class="finding failure">
      <b>
        Out of memory on {device}
        {ofRank(rank)}
        {step !== null && ` in step ${step}`}.
      </b>{" "}
      {requested_bytes !== null && `It was asked for ${bytes(requested_bytes)}. `}
      {live && `${bytes(live.bytes)} was live. `}
      {line && (
        <p>
          <LineLink line={line} /> <LineText line={line} />
        </p>
      )}
    </article>
  );
}

function Curve({ curve }: { curve: NonNullable<DeviceMemory["curve"]> }) {
  const series = useMemo(
    (): Series[] => [{ values: curve.bytes, tone: "memory", style: "stairs" }],
    [curve],
  );
  const bands = curve.phases.map(({ name, start_ms, end_ms }) => ({
    from: start_ms,
    to: end_ms,
    tone: name,
    label: name,
  }));
  return (
    <Card
      title={curve.step === null ? "Around the peak" : `Memory over step ${curve.step}`}
      note="drag to zoom, double-click to zoom out"
    >
      <Chart
        label="Live memory during the step of the peak"
        height={230}
        x={curve.ms}
        series={series}
        bands={bands}
        xFormat={time}
        yFormat={bytes}
        binaryY
        tip={(i) => (
          <>
            <b>{bytes(curve.bytes[i])}</b> at {time(curve.ms[i])}
          </>
        )}
      />
    </Card>
  );
}

const HOST_LEGEND = [
  { label: "with its workers", tone: "memory" },
  { label: "the process", tone: "optimizer" },
];

function Resident({ host }: { host: NonNullable<DeviceMemory["host"]> }) {
  const series = useMemo(
    (): Series[] => [
      { values: host.total_bytes, tone: "memory", style: "area" },
      { values: host.own_bytes, tone: "optimizer", style: "line" },
    ],
    [host],
  );
  return (
    <Card title="Resident memory" note={<Legend parts={HOST_LEGEND} />}>
      <Chart
        label="Resident memory over the run"
        height={170}
        x={host.ms}
        series={series}
        xFormat={time}
        yFormat={bytes}
        binaryY
        tip={(i) => (
          <>
            <b>{bytes(host.total_bytes[i])}</b> at {time(host.ms[i])}
          </>
        )}
      />
      <p class="note aside">{host.summary}</p>
    </Card>
  );
}

function Holders({ title, live }: { title: string; live: Snapshot }) {
  const report = useReport();
  const rows = live.lines.map((holder) => ({ ...holder, line: lineAt(report, holder.line) }));
  if (!rows.some(({ line }) => line)) return null;
  const unknown = (
    <span class="note">No line: older than the recording, or made with no stack</span>
  );
  const columns: Column<(typeof rows)[number]>[] = [
    { title: "Line", cell: ({ line }) => <LineLink line={line} /> },
    {
      title: "Source",
      class: "wide",
      cell: ({ line }) => (line ? <LineText line={line} /> : unknown),
    },
    { title: "Holds", class: "quiet", cell: ({ parts }) => parts },
    figure("Grows per step", ({ line }) => line?.growth_bytes || null, bytes),
    heat("Live", rows, (row) => row.bytes, bytes, "memory"),
    { title: "Share", class: "figure quiet", cell: (row) => percent(row.bytes, live.bytes) },
  ];
  return (
    <Card title={title} note="by the line that allocated it">
      <Table
        rows={rows}
        columns={columns}
        limit={12}
        target={({ line }) => placeOf(report, line)}
      />
    </Card>
  );
}

function Peak({ memory }: { memory: DeviceMemory }) {
  const report = useReport();
  const { device, rank, peak, peak_bytes, peak_step, recorded_peak_bytes, reserved_bytes } = memory;
  const line = lineAt(report, memory.peak_line);
  const parts = (peak?.parts ?? [])
    .filter(({ bytes }) => bytes !== null)
    .map(({ name, bytes }) => ({ label: name, tone: TONES[name] ?? "other", value: bytes }));
  const facts = [
    peak_step !== null && `in step ${count(peak_step)}`,
    recorded_peak_bytes &&
      `${bytes(recorded_peak_bytes)} in recorded steps${recorded_peak_bytes === peak?.bytes ? ", shown here" : ""}`,
    reserved_bytes && `${bytes(reserved_bytes)} reserved`,
  ];
  const note = (
    <>
      {line && (
        <span>
          reached at <LineLink line={line} />
        </span>
      )}
      {facts.filter(Boolean).map((fact) => (
        <span>{fact}</span>
      ))}
      <Choice
        label="Device"
        options={report.memory.map(({ device }) => device)}
        value={device}
        onChange={(device) => adjust({ device })}
      />
    </>
  );
  return (
    <Card
      title={`Peak: ${bytes(peak_bytes)} on ${device}${ofRank(rank)}`}
      note={note}
    >
      {peak && <Split parts={parts} format={bytes} />}
      {report.imported && (
        <p class="note aside">
          A trace doesn't tell parameters, gradients and optimizer state apart.{" "}
          <code>torchblame run</code> does.
        </p>
      )}
    </Card>
  );
}

export function Memory() {
  const report = useReport();
  const { params } = usePlace();
  const memory = report.memory.find(({ device }) => device === params.device) ?? report.memory[0];
  const host = report.memory.find(({ host }) => host)?.host;
  if (!memory)
    return (
      <Empty title="No memory events">
        {report.imported ? (
          <>
            This trace has none. Give torch.profiler <code>profile_memory=True</code>, or record
            with <code>torchblame run train.py</code>.
          </>
        ) : (
          <>
            Record again without <code>--no-memory</code>.
          </>
        )}
      </Empty>
    );
  return (
    <div class="column">
      <Failure memory={memory} />
      {memory.failure?.live && <Holders title="Live when it ran out" live={memory.failure.live} />}
      {report.findings
        .filter(({ id }) => memory.finding_ids.includes(id))
        .map((finding) => (
          <FindingNote finding={finding} linked />
        ))}
      <Peak memory={memory} />
      {memory.peak && <Holders title="Live at the peak" live={memory.peak} />}
      {memory.curve && <Curve curve={memory.curve} />}
      <MemoryHistory />
      {host && <Resident host={host} />}
    </div>
  );
}
