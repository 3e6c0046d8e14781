import { Split } from "../components/Bars";
import { Card } from "../components/Layout";
import { LineLink, LineText } from "../components/LineLink";
import { Link } from "../components/Link";
import { figure, heat, Table, type Column } from "../components/Table";
import { bytes, count, percent, time } from "../lib/format";
import { sum } from "../lib/math";
import type { Device, Kernel, Site } from "../payload";
import { lineAt, perStep, placeOf, useReport } from "../report";

const IN_OVERVIEW = 6;
const TONES = ["device", "comm", "python", "other"];

function Parts({ device }: { device: Device }) {
  const parts = device.parts.map(({ name, ms }, i) => ({
    label: name,
    tone: TONES[i]!,
    value: ms,
  }));
  return <Split parts={parts.filter(({ value }) => value > 1e-6)} format={time} />;
}

function Kernels({ top }: { top?: number }) {
  const { kernels } = useReport();
  if (!kernels.length) return null;
  const whole = sum(kernels, ({ ms }) => ms);
  const columns: Column<Kernel>[] = [
    { title: "Kernel", class: "wide", cell: (row) => <code title={row.name}>{row.label}</code> },
    figure("Calls", (row) => row.calls, count),
    heat("Time", kernels, (row) => row.ms, time, "device"),
    { title: "Share", class: "figure quiet", cell: ({ ms }) => percent(ms, whole) },
  ];
  return (
    <>
      <h3>Top kernels</h3>
      <Table id="kernels" rows={kernels.slice(0, top)} columns={columns} limit={12} />
    </>
  );
}

function Sites(props: { id: string; title: string; note: string; sites: Site[]; cost: string }) {
  const report = useReport();
  const { id, title, note, sites, cost } = props;
  if (!sites.length) return null;
  const lineOf = (site: Site) => lineAt(report, site.line);
  const where = (site: Site) =>
    lineOf(site) ? <LineLink line={lineOf(site)} /> : <small>{site.phase ?? "no launch"}</small>;
  const what = (site: Site) => (
    <>
      {lineOf(site) && <LineText line={lineOf(site)!} />}{" "}
      <small>{[site.op, site.name].filter(Boolean).join(", ")}</small>
    </>
  );
  const columns: Column<Site>[] = [
    { title: "Where", cell: where },
    { title: "What", class: "wide", cell: what },
    figure("Count", (site) => site.calls, count),
    figure("Size", (site) => site.bytes || null, bytes),
    figure("Not hidden", (site) => site.exposed_ms ?? null, time),
    figure("GPU idle after", (site) => site.idle_ms ?? null, time),
    heat(cost, sites, (site) => site.ms, time, "device"),
  ];
  const target = (site: Site) => placeOf(report, lineOf(site));
  return (
    <Card title={title} note={note}>
      <Table id={id} rows={sites} columns={columns} target={target} limit={8} />
    </Card>
  );
}

function Busy({ device }: { device: Device }) {
  return (
    <span>
      busy <b>{time(device.busy_ms)}</b> ({percent(device.busy_share, 1)}) {perStep(useReport())}
    </span>
  );
}

/** For the overview. */
export function DeviceSummary() {
  const { device } = useReport();
  if (!device) return null;
  const note = (
    <>
      <Busy device={device} /> <Link to={{ view: "gpu", params: {} }}>See all</Link>
    </>
  );
  return (
    <Card title="GPU" note={note}>
      <Parts device={device} />
      <Kernels top={IN_OVERVIEW} />
    </Card>
  );
}

export function DeviceView() {
  const report = useReport();
  const device = report.device!;
  const per = perStep(report);
  const { gaps, syncs, collectives, copies } = device;
  return (
    <div class="column">
      <div class="lead">
        <h1>{device.verdict}</h1>
      </div>
      <Card title={device.names.join(", ") || "GPU"} note={<Busy device={device} />}>
        <Parts device={device} />
        <Kernels />
      </Card>
      <Sites
        id="gaps"
        title="The GPU waits for the host"
        note={`${per}, by what the host was running`}
        sites={gaps}
        cost="Idle"
      />
      <Sites id="syncs" title="The host waits for the GPU" note={per} sites={syncs} cost="Wait" />
      <Sites id="comm" title="Communication" note={per} sites={collectives} cost="Time" />
      <Sites id="copies" title="Copies" note={per} sites={copies} cost="Time" />
    </div>
  );
}
