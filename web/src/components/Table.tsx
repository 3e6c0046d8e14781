import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { count } from "../lib/format";
import { largest, measured, sum } from "../lib/math";
import { adjust, go, usePlace, type Place } from "../lib/place";
import { useWidth } from "../lib/size";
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

function withData<Row>(columns: Column<Row>[], rows: Row[]): Column<Row>[] {
  return columns.filter(
    ({ value }) => !value || measured(rows, (row) => (value(row) === null ? null : 1)),
  );
}

/** The order named by the place's `param`: a column's title, after "-" if reversed. */
function useOrder<Row>(columns: Column<Row>[], param: string | undefined, atFirst = "") {
  const { params } = usePlace();
  const order = (param && params[param]) || atFirst;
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

/** About the least that a column needs, in pixels. */
function room({ class: kind = "" }: { class?: string }): number {
  const widths = { wide: 230, hot: 96, bars: 90, figure: 72 };
  return Object.entries(widths).find(([name]) => kind.includes(name))?.[1] ?? 130;
}

/** Up and down move between rows, and Enter uses a row's first control. */
function onRowKey(event: KeyboardEvent): void {
  const row = (event.target as Element).closest("tr")!;
  const more = row.closest(".table")!.querySelector(".more");
  const next = { ArrowDown: row.nextElementSibling ?? more, ArrowUp: row.previousElementSibling };
  if (event.key in next) (next[event.key as keyof typeof next] as HTMLElement | null)?.focus();
  else if (event.key === "Enter" && event.target === row)
    row.querySelector<HTMLElement>("a, button, summary")?.click();
  else return;
  event.preventDefault();
}

interface Props<Row> {
  /** Names it among the view's tables, so that the place keeps how many rows it shows. */
  id: string;
  rows: Row[];
  columns: Column<Row>[];
  /** The place's parameter that keeps the order. Without it the table isn't sortable. */
  sort?: string;
  /** The title of the column that it is sorted by at first. */
  sortedBy?: string;
  /** For a tree: the rows to show, given a way to sort each level. */
  arrange?: (sorted: (rows: Row[]) => Row[]) => Row[];
  limit?: number;
  /** Where a click anywhere on the row leads. One of its cells holds the same link. */
  target?: (row: Row) => Place | null;
  rowClass?: (row: Row) => string | undefined;
}

/** Where its columns don't fit side by side, each row becomes a block of labelled figures. */
export function Table<Row>(props: Props<Row>) {
  const { id, rows, columns, sort, sortedBy, arrange, limit = 100, target, rowClass } = props;
  const box = useRef<HTMLDivElement>(null);
  const width = useWidth(box);
  const param = `${id}-rows`;
  const length = Math.max(limit, Number(usePlace().params[param]) || 0);
  const shown = rows.length ? withData(columns, rows) : columns;
  const { head, sorted } = useOrder(shown, sort, sortedBy);
  const ordered = arrange ? arrange(sorted) : sorted(rows);
  const hidden = ordered.length - length;

  const firstNew = useRef(-1);
  const showMore = () => {
    firstNew.current = length;
    adjust({ [param]: `${2 * (length + limit)}` });
  };
  useLayoutEffect(() => {
    box.current!.querySelector("tbody")!.rows[firstNew.current]?.focus();
    firstNew.current = -1;
  }, [length]);

  return (
    <div class={width && width < sum(shown, room) ? "table stacked" : "table"} ref={box}>
      <table>
        {head}
        <tbody onKeyDown={onRowKey}>
          {ordered.slice(0, length).map((row, index) => {
            const to = target?.(row);
            return (
              <tr
                class={`${to ? "leads" : ""} ${rowClass?.(row) ?? ""}`}
                tabIndex={index ? -1 : 0}
                onClick={() => to && getSelection()?.isCollapsed && go(to)}
              >
                {shown.map((column) => (
                  <td class={column.class} data-title={column.title}>
                    {column.cell(row)}
                  </td>
                ))}
              </tr>
            );
          })}
        </tbody>
      </table>
      {!ordered.length && <p class="nothing">Nothing matches.</p>}
      {hidden > 0 && (
        <button class="more" onClick={showMore}>
          Show more ({count(hidden)} left)
        </button>
      )}
    </div>
  );
}
