import { Code } from "../components/Code";
import { Card } from "../components/Layout";
import { LineLink } from "../components/LineLink";
import { figure, Table, type Column } from "../components/Table";
import { count } from "../lib/format";
import type { Stalled } from "../payload";
import { lineAt, useReport } from "../report";

function Who({ name, awaited }: Stalled) {
  return (
    <>
      {name} {awaited && <span class="badge bad">holds the job up</span>}
    </>
  );
}

function At({ at, line }: Stalled) {
  const known = lineAt(useReport(), line);
  return known ? <LineLink line={known} /> : <code>{at}</code>;
}

function Where({ source, stack }: Stalled) {
  if (!stack.length) return null;
  return (
    <details>
      <summary>{source ? <Code text={source} /> : "stack"}</summary>
      {stack.map((frame) => (
        <div>
          <code>{frame}</code>
        </div>
      ))}
    </details>
  );
}

const COLUMNS: Column<Stalled>[] = [
  { title: "Who", cell: Who },
  figure("Steps", (row) => row.step, count),
  { title: "At", cell: (row) => <At {...row} /> },
  { title: "Source and stack", class: "wide", cell: Where },
  { title: "Doing", class: "prose", cell: ({ doing }) => doing },
];

export function Stalls() {
  const { stalls } = useReport();
  if (!stalls.length) return null;
  return (
    <Card title="Stalled" note="where each rank and worker is">
      <Table
        id="stalls"
        rows={stalls}
        columns={COLUMNS}
        limit={12}
        rowClass={({ awaited }) => (awaited ? "marked" : "")}
      />
    </Card>
  );
}
