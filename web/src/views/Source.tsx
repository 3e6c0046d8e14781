import { Fragment } from "preact";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { Heat, type Tone } from "../components/Bars";
import { Pieces } from "../components/Code";
import { FindingNote } from "../components/FindingNote";
import { bytes, plural, time } from "../lib/format";
import { highlight, type Piece } from "../lib/highlight";
import { largest, measured } from "../lib/math";
import type { Line, Measure, Report, SourceFile } from "../payload";
import { about, lineAt, perStep, useReport } from "../report";

const CONTEXT = 4;
const SHORT_FILE = 200;
const SHORTEST_FOLD = 6;

interface Gutter {
  title: string;
  hint: string;
  tone: Tone;
  value: (line: Line) => Measure;
  /** Whether fused kernels count in it. */
  fused?: boolean;
}

const inCallees = ({ callees, inclusive_ms, total_ms }: Line) =>
  callees.length ? Math.max(0, (inclusive_ms ?? 0) - (total_ms ?? 0)) : null;

const HOST: Gutter[] = [
  {
    title: "Forward",
    tone: "forward",
    hint: "Operators that the line calls",
    value: (line) => line.op_ms,
    fused: true,
  },
  {
    title: "Backward",
    tone: "backward",
    hint: "Backward work that it causes",
    value: (line) => line.backward_ms,
    fused: true,
  },
  {
    title: "Python",
    tone: "python",
    hint: "Python, NumPy, I/O and waiting",
    value: (line) => line.python_ms,
  },
];
const OTHERS: Gutter[] = [
  {
    title: "Device",
    tone: "device",
    hint: "Its kernels, forward and backward",
    value: (line) => line.device_ms,
  },
  {
    title: "Memory",
    tone: "memory",
    hint: "Memory that it allocates",
    value: (line) => line.alloc_bytes,
  },
  {
    title: "Callees",
    tone: "other",
    hint: "Host time of the lines that it leads to",
    value: inCallees,
  },
];

/** The measured columns. The host's three share a scale, and all files do, so that bars compare. */
function guttersOf({ lines }: Report) {
  const hostMax = largest(HOST, ({ value }) => largest(lines, value));
  return [...HOST, ...OTHERS]
    .filter(({ value }) => measured(lines, value))
    .map((gutter) => ({
      ...gutter,
      format: gutter.tone === "memory" ? bytes : time,
      max: HOST.includes(gutter) ? hostMax : largest(lines, gutter.value),
    }));
}

function textOf(file: SourceFile): Map<number, Piece[]> {
  const text = new Map<number, Piece[]>();
  for (const [first, stretch] of file.text)
    highlight(stretch).forEach((pieces, offset) => text.set(first + offset, pieces));
  return text;
}

/** Line numbers in runs, of which the long ones far from any cost are folded. */
function runsOf(text: Map<number, Piece[]>, lines: Line[]) {
  const near = new Set<number>();
  for (const { line } of lines)
    for (let offset = -CONTEXT; offset <= CONTEXT; offset++) near.add(line + offset);
  const numbers = [...new Set([...text.keys(), ...lines.map(({ line }) => line)])];
  const runs: { numbers: number[]; folded: boolean }[] = [];
  for (const number of numbers.sort((a, b) => a - b)) {
    const folded = text.size > SHORT_FILE && !near.has(number);
    if (runs.at(-1)?.folded !== folded) runs.push({ numbers: [], folded });
    runs.at(-1)!.numbers.push(number);
  }
  return runs.map((run) => ({ ...run, folded: run.folded && run.numbers.length >= SHORTEST_FOLD }));
}

interface Props {
  /** All of one file. */
  lines: Line[];
  selected: Line;
  onSelect: (line: Line) => void;
}

export function Source({ lines, selected, onSelect }: Props) {
  const report = useReport();
  const scroller = useRef<HTMLDivElement>(null);
  const [unfolded, setUnfolded] = useState<number[]>([]);
  const gutters = useMemo(() => guttersOf(report), [report]);
  const text = useMemo(() => textOf(report.files[selected.file]!), [lines]);
  const runs = useMemo(() => runsOf(text, lines), [lines]);
  const costs = useMemo(() => new Map(lines.map((line) => [line.line, line])), [lines]);

  useLayoutEffect(() => {
    const box = scroller.current!;
    const top = box.querySelector<HTMLElement>(".selected")!.offsetTop - box.scrollTop;
    if (top < 40 || top > box.clientHeight - 60) box.scrollTop += top - box.clientHeight / 3;
  }, [selected]);

  const functionAfter = (fold: number) =>
    runs[fold + 1]?.numbers.map((number) => costs.get(number)?.function).find(Boolean);

  const row = (number: number) => {
    const line = costs.get(number);
    const pieces = text.get(number);
    const findings = report.findings.filter((each) => lineAt(report, each.line) === line);
    return (
      <Fragment key={number}>
        <tr
          class={line === selected ? "blamed selected" : line && "blamed"}
          onClick={line && (() => onSelect(line))}
        >
          {gutters.map(({ value, format, fused, ...rest }) => (
            <td class="gutter">
              {line && value(line) !== null && (
                <Heat
                  value={value(line)}
                  format={(ms) => (fused ? about(line) : "") + format(ms)}
                  {...rest}
                />
              )}
            </td>
          ))}
          <td class="number">
            {line ? <button aria-pressed={line === selected}>{number}</button> : number}
          </td>
          <td class="text">{pieces ? <Pieces pieces={pieces} /> : line?.function}</td>
        </tr>
        {findings.map((finding) => (
          <tr>
            <td class="gutter" colSpan={gutters.length + 1} />
            <td class="remark">
              <FindingNote finding={finding} />
            </td>
          </tr>
        ))}
      </Fragment>
    );
  };

  return (
    <div class="source" ref={scroller} style={{ "--gutters": gutters.length }}>
      <table>
        <thead>
          <tr>
            {gutters.map(({ title, hint, tone }) => (
              <th title={hint} style={{ "--tone": `var(--${tone})` }}>
                {title}
              </th>
            ))}
            <td />
            <td class="note">
              {perStep(report)}
              {report.function_lines && " · the trace keeps only each function's first line"}
              {!text.size && !report.imported && " · this file's text could not be read"}
            </td>
          </tr>
        </thead>
        <tbody>
          {runs.map(({ numbers, folded }, index) =>
            folded && !unfolded.includes(index) ? (
              <tr class="fold" key={`fold ${index}`}>
                <td colSpan={gutters.length + 1} />
                <td>
                  <button onClick={() => setUnfolded([...unfolded, index])}>
                    ⋯ {plural(numbers.length, "line")}
                    <code>{functionAfter(index)}</code>
                  </button>
                </td>
              </tr>
            ) : (
              <Fragment key={index}>{numbers.map(row)}</Fragment>
            ),
          )}
        </tbody>
      </table>
    </div>
  );
}
