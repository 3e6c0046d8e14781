import { Choice, Search } from "../components/Controls";
import { Empty } from "../components/Layout";
import { LineLink } from "../components/LineLink";
import { figure, heat, Table, type Column } from "../components/Table";
import { count, flops, time } from "../lib/format";
import { matches } from "../lib/math";
import { adjust, usePlace } from "../lib/place";
import type { Named, Operator } from "../payload";
import { lineAt, perStep, useReport } from "../report";

const NAME: Column<Named> = {
  title: "Name",
  class: "wide",
  value: ({ name }) => name,
  cell: ({ name }) => <code title={name}>{name}</code>,
};
const CALLS = figure<Named>("Calls", ({ calls }) => calls, count);

function Listing({ show }: { show: string }) {
  const report = useReport();
  const query = usePlace().params.q ?? "";
  const found = <Row extends Named>(rows: Row[]) => rows.filter(({ name }) => matches(query, name));
  if (show === "operators") {
    const { ops } = report;
    const columns: Column<Operator>[] = [
      NAME,
      {
        title: "Costliest line",
        value: (op) => op.line,
        cell: (op) => <LineLink line={lineAt(report, op.line)} />,
      },
      CALLS,
      heat("Self", ops, (op) => op.self_ms, time, "forward"),
      figure("Total", (op) => op.ms, time),
      heat("Device", ops, (op) => op.device_ms, time, "device"),
      figure("FLOPs", (op) => op.flops, flops),
    ];
    return <Table id={show} rows={found(ops)} columns={columns} sort="sort" />;
  }
  const rows = show === "kernels" ? report.kernels : report.regions;
  const columns = [
    NAME,
    CALLS,
    figure<Named>("Each", ({ ms, calls }) => ms && ms / calls, time),
    heat("Total", rows, ({ ms }) => ms, time, show === "kernels" ? "device" : "python"),
  ];
  return <Table id={show} rows={found(rows)} columns={columns} sort="sort" />;
}

export function Operators() {
  const report = useReport();
  const { params } = usePlace();
  const lists = { operators: report.ops, kernels: report.kernels, regions: report.regions };
  const options = Object.entries(lists).flatMap(([name, rows]) => (rows.length ? [name] : []));
  const show = options.find((name) => name === params.show) ?? options[0];
  if (!show)
    return (
      <Empty title="No operators">
        No step with operators was recorded. Run for more steps, or record all of them with{" "}
        <code>--all-steps</code>.
      </Empty>
    );
  const rows: Named[] = lists[show as keyof typeof lists];
  const found = rows.filter(({ name }) => matches(params.q ?? "", name));
  return (
    <div class="column">
      <div class="toolbar">
        <Choice label="List" options={options} value={show} onChange={(show) => adjust({ show })} />
        <Search label={`Search ${show}`} matches={found} />
        <span class="note">{perStep(report)}</span>
      </div>
      <div class="card">
        <Listing key={show} show={show} />
      </div>
    </div>
  );
}
