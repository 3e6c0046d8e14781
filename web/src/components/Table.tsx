import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { count } from "../lib/format";
import { largest, measured } from "../lib/math";
import { adjust, go, usePlace, type Place } from "../lib/place";
import { Heat, type Tone } from "./Bars";

export interface Column<Row> {
  title: string;
  cell: (row: Row) => ComponentChildren;
  /** What to sort by. A column where it is null in every row is left out. */
  value?: (row: Row) => number | string | null;
  class?: string;
  hint?: string;
}

type Value<Row> = (row: Row) => number | null;
type Format = (value: number | null) => string;

export function figure<Row>(title: string, value: Value<Row>, format: Format): Column<Row> {
  return { title, value, class: "figure", cell: (row) => format(value(row)) };
}

export function heat<Row>(
  title: string,
  rows: Row[],
  value: Value<Row>,
  format: Format,
  tone: Tone,
  max = largest(rows, value),
): Column<Row> {
  const cell = (row: Row) => <Heat value={value(row)} max={max} tone={tone} format={format} />;
  return { title, value, class: "figure hot", cell };
}

export function withData<Row>(columns: Column<Row>[], rows: Row[]): Column<Row>[] {
  return columns.filter(
    ({ value }) => !value || measured(rows, (row) => (value(row) === null ? null : 1)),
  );
}

/** The order named by the place's `param`: a column's title, after "-" if reversed. */
export function useOrder<Row>(columns: Column<Row>[], param: string | undefined) {
  const { params } = usePlace();
  const order = (param && params[param]) || "";
  const reversed = order.startsWith("-");
  const by = columns.find((column) => column.title === order.replace(/^-/, ""));
  const compare = (a: Row, b: Row) => {
    const [x, y] = [by?.value?.(a) ?? -Infinity, by?.value?.(b) ?? -Infinity];
    const ahead =
      typeof x === "string" || typeof y === "string"
        ? String(x).localeCompare(String(y), "en", { numeric: true })
        : Number(y > x) - Number(y < x);
    return reversed ? -ahead : ahead;
  };
  const head = (
    <thead>
      <tr>
        {columns.map((column) => {
          const falling = reversed !== !!column.class?.includes("figure");
          const sort = column !== by ? undefined : falling ? "descending" : "ascending";
          const next = column === by && !reversed ? `-${column.title}` : column.title;
          return (
            <th scope="col" class={column.class} title={column.hint} aria-sort={sort}>
              {param && column.value ? (
                <button onClick={() => adjust({ [param]: next })}>{column.title}</button>
              ) : (
                column.title
              )}
            </th>
          );
        })}
      </tr>
    </thead>
  );
  return { head, sorted: (rows: Row[]) => (by ? [...rows].sort(compare) : rows) };
}

interface Props<Row> {
  rows: Row[];
  columns: Column<Row>[];
  /** The place's parameter that keeps the order. Without it the table isn't sortable. */
  sort?: string;
  limit?: number;
  /** Where a click anywhere on the row leads. One of its cells holds the same link. */
  target?: (row: Row) => Place | null;
  rowClass?: (row: Row) => string | undefined;
}

export function Table<Row>({ rows, columns, sort, limit = 100, target, rowClass }: Props<Row>) {
  const [more, setMore] = useState(0);
  const shown = rows.length ? withData(columns, rows) : columns;
  const { head, sorted } = useOrder(shown, sort);
  const hidden = rows.length - limit - more;
  return (
    <div class="table">
      <table>
        {head}
        <tbody>
          {sorted(rows)
            .slice(0, limit + more)
            .map((row) => {
              const to = target?.(row);
              return (
                <tr
                  class={`${to ? "leads" : ""} ${rowClass?.(row) ?? ""}`}
                  onClick={() => to && getSelection()?.isCollapsed && go(to)}
                >
                  {shown.map((column) => (
                    <td class={column.class}>{column.cell(row)}</td>
                  ))}
                </tr>
              );
            })}
        </tbody>
      </table>
      {!rows.length && <p class="nothing">Nothing matches.</p>}
      {hidden > 0 && (
        <button class="more" onClick={() => setMore(2 * more + 3 * limit)}>
          Show more ({count(hidden)} left)
        </button>
      )}
    </div>
  );
}
