import type { LineId } from "../payload";
import { lineAt, placeOf, useReport } from "../report";
import { LineLink, LineText } from "./LineLink";
import type { Column } from "./Table";

/** The first columns of a table of lines, and where its rows lead. `name` stands in for a line. */
export function useLineColumns<Row extends { line: LineId; name?: string | null }>() {
  const report = useReport();
  const source = (row: Row) => {
    const line = lineAt(report, row.line);
    return line ? <LineText line={line} /> : <small>{row.name}</small>;
  };
  const columns: Column<Row>[] = [
    { title: "Line", cell: (row) => <LineLink line={lineAt(report, row.line)} /> },
    { title: "Source", class: "wide", cell: source },
  ];
  return { columns, target: (row: Row) => placeOf(report, lineAt(report, row.line)) };
}
