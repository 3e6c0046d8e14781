import { Card, Empty } from "../components/Layout";
import { LineLink, LineText } from "../components/LineLink";
import { figure, heat, Table, type Column } from "../components/Table";
import { byteRate, bytes, count, percent, rankList, time } from "../lib/format";
import { largest } from "../lib/math";
import type { Collective, Rank } from "../payload";
import { lineAt, perStep, useReport } from "../report";

const capital = (word: string) => word[0]!.toUpperCase() + word.slice(1);

const COLLECTIVES: Column<Collective>[] = [
  {
    title: "Collective",
    class: "wide",
    cell: ({ name, group }) => (
      <>
        <code>{name}</code> {group && <small>group {group}</small>}
      </>
    ),
  },
  figure("Ranks", (row) => row.ranks, count),
  figure("Calls", (row) => row.calls, count),
  figure("Size", (row) => row.bytes, bytes),
  figure("Time", (row) => row.ms, time),
  {
    ...figure("Bus bandwidth", (row) => row.bus_bytes_per_s, byteRate),
    hint: "≥ marks a time that includes waiting for other ranks",
    cell: ({ bus_bytes_per_s: rate, includes_waiting }) =>
      (rate && includes_waiting ? "≥ " : "") + byteRate(rate),
  },
];

function Collectives() {
  const report = useReport();
  if (!report.collectives.length) return null;
  return (
    <Card title="Collectives" note={perStep(report)}>
      <Table id="collectives" rows={report.collectives} columns={COLLECTIVES} limit={12} />
    </Card>
  );
}

function MissingRanks() {
  const { ranks, missing_ranks: missing } = useReport();
  if (!missing.length) return null;
  return (
    <p class="finding">
      This covers {count(ranks.length)} of {count(ranks.length + missing.length)} ranks. Missing:{" "}
      {rankList(missing)}. The one that the others wait for may be among the missing. To compare
      them all, record every rank and pass every host's folder.
    </p>
  );
}

export function Ranks() {
  const report = useReport();
  const { ranks, straggler } = report;
  if (ranks.length < 2 && !report.missing_ranks.length && !report.collectives.length)
    return (
      <Empty title="One rank">
        To compare ranks, record them all with{" "}
        <code>torchrun --nproc-per-node 2 -m torchblame run train.py</code>, or report on a folder
        with a trace for each.
      </Empty>
    );
  const isSlow = ({ rank }: Rank) => rank === straggler?.rank;
  const name: Column<Rank> = {
    title: "Rank",
    class: "named",
    value: ({ rank }) => `${rank}`,
    cell: (row) => (
      <>
        {row.rank} {isSlow(row) && <span class="badge bad">straggler</span>}
      </>
    ),
  };
  const phases = report.phases.map(({ name }) => name);
  const max = largest(phases, (phase) => largest(ranks, (rank) => rank.phases[phase]));
  const byPhase = [
    name,
    figure<Rank>("Median step", (rank) => rank.median_ms, time),
    ...phases.map((phase) =>
      heat(capital(phase), ranks, (rank) => rank.phases[phase] ?? null, time, phase, max),
    ),
    heat("Waits for others", ranks, (rank) => rank.wait_ms, time, "bad", max),
  ];
  const hidden = ({ comm_ms, comm_overlap_ms }: Rank) =>
    comm_ms && comm_overlap_ms !== null ? comm_overlap_ms / comm_ms : null;
  const onDevice = [
    name,
    heat("Device busy", ranks, (rank) => rank.device_busy_ms, time, "device"),
    heat("Communication", ranks, (rank) => rank.comm_ms, time, "comm"),
    heat("Hidden by compute", ranks, hidden, (share) => percent(share, 1), "python", 1),
  ];
  const line = lineAt(report, straggler?.line);
  const table = (columns: Column<Rank>[], sort: string) => (
    <Table
      id={sort}
      rows={ranks}
      columns={columns}
      sort={sort}
      limit={64}
      rowClass={(row) => (isSlow(row) ? "marked" : "")}
    />
  );
  return (
    <div class="column ranks">
      <div class="lead">
        <div>
          <h1>
            {straggler
              ? `The other ranks wait for rank ${straggler.rank}, about ${time(straggler.loss_ms)} ${perStep(report)}.`
              : ranks.length < 2
                ? `Only rank ${ranks[0]!.rank} is here.`
                : "No one rank is seen to hold the others up."}
          </h1>
          {line && (
            <p>
              It loses {time(straggler?.line_ms)} at <LineLink line={line} />{" "}
              <LineText line={line} />
            </p>
          )}
        </div>
      </div>
      <MissingRanks />
      <Card title="Rank against phase" note={`${perStep(report)}; phases leave out the wait`}>
        {table(byPhase, "sort")}
      </Card>
      {ranks.some((rank) => rank.device_busy_ms !== null) && (
        <Card title="Devices" note={perStep(report)}>
          {table(onDevice, "devices")}
        </Card>
      )}
      <Collectives />
    </div>
  );
}
