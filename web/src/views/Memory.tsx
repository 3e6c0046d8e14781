import { useMemo } from "preact/hooks";
import { Legend, Split } from "../components/Bars";
import { Chart, fits, type Series } from "../components/Chart";
import { Choice } from "../components/Controls";
import { FindingNote } from "../components/FindingNote";
import { Card, Empty, Prose } from "../components/Layout";
import { LineLink, LineText } from "../components/LineLink";
import { useLineColumns } from "../components/LineColumns";
import { heat, Table, type Column } from "../components/Table";
import { bytes, count, percent, time } from "../lib/format";
import { adjust, usePlace } from "../lib/place";
import type { DeviceMemory, Leak, Snapshot } from "../payload";
import { lineAt, peakScope, placeOf, useReport } from "../report";
import { MemoryHistory } from "./History";

const TONES: Record<string, string> = {
  parameters: "forward",
  gradients: "backward",
  "optimizer state": "optimizer",
  activations: "memory",
};

const ofRank = (rank: number | null) => (rank === null ? "" : ` of rank ${rank}`);

export function peakSize({ peak_bytes, peak_floor, peak_estimated }: DeviceMemory): string {
  return (
    (peak_bytes === null ? "" : peak_floor ? "≥ " : peak_estimated ? "~" : "") + bytes(peak_bytes)
  );
}

export function Failure({ memory: { device, failure, host } }: { memory: DeviceMemory }) {
  const line = lineAt(useReport(), failure?.line);
  if (!failure && host?.killed)
    return (
      <article class="finding failure">
        <b>Killed, most likely for memory.</b> {host.summary}
      </article>
    );
  if (!failure) return null;
  const { rank, step, requested_bytes, live, advice } = failure;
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
      {advice && (
        <p>
          <Prose text={advice} />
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
      title={
        curve.step === null
          ? "Around the recorded peak"
          : `Step ${curve.step}, the highest of those recorded`
      }
      note="drag to zoom, double-click to zoom out"
    >
      <Chart
        id="step-zoom"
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
      {
        values: host.ms.map(() => host.limit_bytes),
        tone: "bad",
        style: "dashes",
        mayOverflow: true,
      },
    ],
    [host],
  );
  const inSight = fits(series, host.limit_bytes);
  const limit = {
    label: `limit ${bytes(host.limit_bytes)}${inSight ? "" : ", far above"}`,
    tone: "bad",
  };
  return (
    <Card title="Host memory, tensors or not" note={<Legend parts={[...HOST_LEGEND, limit]} />}>
      <Chart
        id="host-zoom"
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

function Leaks({ leaks }: { leaks: Leak[] }) {
  const report = useReport();
  const { columns, target } = useLineColumns<Leak>();
  if (!leaks.length) return null;
  const keeper = ({ kept_in, kept_line }: Leak) => (
    <>
      {kept_in && <code>{kept_in}</code>} <LineLink line={lineAt(report, kept_line)} />
    </>
  );
  const all: Column<Leak>[] = [
    ...columns,
    { title: "What", class: "quiet", cell: ({ kind }) => kind },
    { title: "Kept in", class: "named", value: ({ kept_in }) => kept_in, cell: keeper },
    heat("Grows per step", leaks, (leak) => leak.growth_bytes, bytes, "bad"),
  ];
  return (
    <Card title="What grows">
      <Table id="leaks" rows={leaks} columns={all} target={target} limit={8} />
    </Card>
  );
}

function Holders({ id, title, live }: { id: string; title: string; live: Snapshot }) {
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
    heat("Live", rows, (row) => row.bytes, bytes, "memory"),
    { title: "Share", class: "figure quiet", cell: (row) => percent(row.bytes, live.bytes) },
  ];
  return (
    <Card title={title} note="by the line that allocated it">
      <Table
        id={id}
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
  const { device, rank, peak, peak_step, recorded_peak_bytes, reserved_bytes } = memory;
  const line = lineAt(report, memory.peak_line);
  const parts = (peak?.parts ?? [])
    .filter(({ bytes }) => bytes)
    .map(({ name, bytes }) => ({ label: name, tone: TONES[name] ?? "other", value: bytes }));
  const facts = [
    peak_step !== null && `in step ${count(peak_step)}`,
    recorded_peak_bytes &&
      `the recorded steps reach ${bytes(recorded_peak_bytes)}${recorded_peak_bytes === peak?.bytes ? ", shown here" : ""}`,
    reserved_bytes && `the allocator reserved up to ${bytes(reserved_bytes)}`,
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
      title={`Peak of ${peakScope(report, memory)}: ${peakSize(memory)} of tensors on ${device}${ofRank(rank)}`}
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
  const scope = memory.peak_seen ? peakScope(report, memory) : "the recorded steps";
  return (
    <div class="column">
      <Failure memory={memory} />
      {memory.failure?.live && (
        <Holders id="failure" title="Live when it ran out" live={memory.failure.live} />
      )}
      {report.findings
        .filter(({ id }) => memory.finding_ids.includes(id))
        .map((finding) => (
          <FindingNote finding={finding} linked />
        ))}
      <Leaks leaks={report.memory.flatMap(({ leaks }) => leaks)} />
      <Peak memory={memory} />
      {memory.peak && (
        <Holders id="peak" title={`Live at the peak of ${scope}`} live={memory.peak} />
      )}
      {memory.curve && <Curve curve={memory.curve} />}
      <MemoryHistory />
      {host && <Resident host={host} />}
    </div>
  );
}
