import { useMemo } from "preact/hooks";
import { Split } from "../components/Bars";
import { Chart, type Series } from "../components/Chart";
import { Choice } from "../components/Controls";
import { FindingNote } from "../components/FindingNote";
import { Card, Empty } from "../components/Layout";
import { LineLink, LineText, LineTip } from "../components/LineLink";
import { figure, heat, Table, type Column } from "../components/Table";
import { bytes, percent, time } from "../lib/format";
import { adjust, usePlace } from "../lib/place";
import type { DeviceMemory } from "../payload";
import { lineAt, placeOf, useReport } from "../report";
import { MemoryHistory } from "./History";

const TONES: Record<string, string> = {
  parameters: "forward",
  gradients: "backward",
  "optimizer state": "optimizer",
  activations: "memory",
};

function Curve({ curve }: { curve: NonNullable<DeviceMemory["curve"]> }) {
  const report = useReport();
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
      title={curve.step === null ? "Over the trace" : `Over step ${curve.step}`}
      note="drag to zoom, double-click to zoom out"
    >
      <Chart
        label="Live memory during the step"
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
            <LineTip line={lineAt(report, curve.line[i])} />
          </>
        )}
      />
    </Card>
  );
}

function Holders({ memory }: { memory: DeviceMemory }) {
  const report = useReport();
  const rows = memory.lines.map(({ line, bytes }) => ({ line: lineAt(report, line), bytes }));
  if (!rows.some(({ line }) => line)) return null;
  type Row = (typeof rows)[number];
  const unknown = (
    <span class="note">No line: older than the recording, or made outside Python</span>
  );
  const columns: Column<Row>[] = [
    { title: "Line", cell: ({ line }) => <LineLink line={line} /> },
    {
      title: "Source",
      class: "wide",
      cell: ({ line }) => (line ? <LineText line={line} /> : unknown),
    },
    figure("Leaves behind", ({ line }) => line?.growth_bytes || null, bytes),
    heat("Live", rows, (row) => row.bytes, bytes, "memory"),
    { title: "Share", class: "figure quiet", cell: (row) => percent(row.bytes, memory.peak_bytes) },
  ];
  return (
    <Card title="Live at the peak" note="by the line that allocated it">
      <Table
        rows={rows}
        columns={columns}
        limit={15}
        target={({ line }) => placeOf(report, line)}
      />
    </Card>
  );
}

export function Memory() {
  const report = useReport();
  const { params } = usePlace();
  const memory = report.memory.find(({ device }) => device === params.device) ?? report.memory[0];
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
  const devices = report.memory.map(({ device }) => device);
  const parts = memory.parts.map(({ name, bytes }) => ({
    label: name,
    tone: TONES[name] ?? "other",
    value: bytes,
  }));
  const where = memory.rank === null ? memory.device : `${memory.device} of rank ${memory.rank}`;
  const note = (
    <>
      {memory.reserved_bytes !== null &&
        `${bytes(memory.reserved_bytes)} ${memory.device === "cpu" ? "resident" : "reserved"}`}
      <Choice
        label="Device"
        options={devices}
        value={memory.device}
        onChange={(device) => adjust({ device })}
      />
    </>
  );
  return (
    <div class="column">
      {report.findings
        .filter(({ id }) => id === "memory-leak")
        .map((finding) => (
          <FindingNote finding={finding} linked />
        ))}
      <Card title={`Peak: ${bytes(memory.peak_bytes)} on ${where}`} note={note}>
        {parts.some(({ value }) => value) ? (
          <Split parts={parts} format={bytes} />
        ) : (
          <p class="note">
            To split the peak into parameters, gradients, optimizer state and activations, record
            with <code>torchblame run</code>.
          </p>
        )}
      </Card>
      {memory.curve && <Curve curve={memory.curve} />}
      <Holders memory={memory} />
      <MemoryHistory />
    </div>
  );
}
