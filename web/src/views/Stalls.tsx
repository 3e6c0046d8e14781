import { Code } from "../components/Code";
import { Card } from "../components/Layout";
import { figure, Table, type Column } from "../components/Table";
import { count } from "../lib/format";
import type { Stalled } from "../payload";
import { useReport } from "../report";

function Who({ name, awaited }: Stalled) {
  return (
    <>
      {name} {awaited && <span class="badge bad">holds the job up</span>}
    </>
  );
}

function Where({ source, stack }: Stalled) {
  if (!stack.length) return null;
  return (
    <details>
      <summary>{source ? <Code text={source} /> : "stack"}</summary>
      {stack.map((frame) => (
        <div class="clip" title={frame}>
          <code>{frame}</code>
        </div>
      ))}
    </details>
  );
}

const COLUMNS: Column<Stalled>[] = [
  { title: "Who", cell: Who },
  figure("Steps", (row) => row.step, count),
  { title: "At", cell: ({ at }) => <code>{at}</code> },
  { title: "Source and stack", class: "wide", cell: Where },
  { title: "Doing", cell: ({ doing }) => doing },
];

export function Stalls() {
  const { stalls } = useReport();
  if (!stalls.length) return null;
  return (
    <Card title="Stalled" note="where each rank and worker is">
      <Table
        rows={stalls}
        columns={COLUMNS}
        limit={12}
        rowClass={({ awaited }) => (awaited ? "marked" : "")}
      />
    </Card>
  );
}
