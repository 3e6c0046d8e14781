import { Fragment } from "preact";
import { useLayoutEffect, useMemo, useRef } from "preact/hooks";
import { Heat, type Tone } from "../components/Bars";
import { Pieces } from "../components/Code";
import { FindingNote } from "../components/FindingNote";
import { bytes, plural, time } from "../lib/format";
import { highlight, type Piece } from "../lib/highlight";
import { largest, measured } from "../lib/math";
import { useToggled } from "../lib/place";
import { useWidth } from "../lib/size";
import type { Line, Measure, Report, SourceFile } from "../payload";
import { about, lineAt, perStep, useReport } from "../report";

const CONTEXT = 4;
const SHORT_FILE = 200;
const SHORTEST_FOLD = 6;
const GUTTER_PIXELS = 68;
const TEXT_PIXELS = 460;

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
const HOST_IN_ONE: Gutter = {
  title: "Time",
  tone: "forward",
  hint: "Forward, backward and Python together",
  value: (line) => line.total_ms,
  fused: true,
};
/** The last are the first to go where there is no room. */
const OTHERS: Gutter[] = [
  {
    title: "Device",
    tone: "device",
    hint: "Its kernels, forward and backward",
    value: (line) => line.device_ms,
  },
  {
    title: "Other threads",
    tone: "data",
    hint: "Its time on other threads and in DataLoader workers, which is no part of the step's",
    value: (line) => line.beside_ms,
  },
  {
    title: "Whole run",
    tone: "optimizer",
    hint: "Not per step: all its time from the run's start to its exit, in recorded steps or not",
    value: (line) => line.run_ms,
  },
  {
    title: "Allocates",
    tone: "memory",
    hint: "The sum of its allocations, whether or not they are live at the peak",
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
function guttersOf({ lines }: Report, width: number) {
  const hostMax = largest(HOST, ({ value }) => largest(lines, value));
  const room = Math.max(2, Math.floor((width - TEXT_PIXELS) / GUTTER_PIXELS));
  const known = (gutters: Gutter[]) => gutters.filter(({ value }) => measured(lines, value));
  const needed = known([...HOST, ...OTHERS.slice(0, 2)]).length;
  return known([...(needed <= room ? HOST : [HOST_IN_ONE]), ...OTHERS])
    .slice(0, room)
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
function runsOf(text: Map<number, Piece[]>, lines: Line[], asked: number | null) {
  const near = new Set<number>();
  for (const { line } of asked === null ? lines : [...lines, { line: asked }])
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
  /** The line to show, which may have no cost. */
  number: number;
  onSelect: (line: Line) => void;
}

export function Source({ lines, number: asked, onSelect }: Props) {
  const report = useReport();
  const scroller = useRef<HTMLDivElement>(null);
  const width = useWidth(scroller);
  const { file } = lines[0]!;
  const [unfolded, unfold] = useToggled(`unfolded-${file}`);
  const gutters = useMemo(() => guttersOf(report, width || Infinity), [report, width]);
  const text = useMemo(() => textOf(report.files[file]!), [lines]);
  const costs = useMemo(() => new Map(lines.map((line) => [line.line, line])), [lines]);
  const costless = costs.has(asked) ? null : asked;
  const runs = useMemo(() => runsOf(text, lines, costless), [lines, costless]);
  // A finding needs more width than the text does.
  const indent = width < 2 * TEXT_PIXELS ? 0 : gutters.length + 1;

  useLayoutEffect(() => {
    const box = scroller.current!;
    const row = box.querySelector<HTMLElement>(".selected, .asked");
    if (!row) return;
    const top = row.offsetTop - box.scrollTop;
    if (top < 40 || top > box.clientHeight - 60) box.scrollTop += top - box.clientHeight / 3;
    if (box.contains(document.activeElement))
      row.querySelector("button")?.focus({ preventScroll: true });
  }, [asked, width]);

  const functionAfter = (fold: number) =>
    runs[fold + 1]?.numbers.map((number) => costs.get(number)?.function).find(Boolean);

  const row = (number: number) => {
    const line = costs.get(number);
    const pieces = text.get(number);
    const findings = report.findings.filter((each) => lineAt(report, each.line) === line);
    return (
      <Fragment key={number}>
        <tr
          class={number !== asked ? line && "blamed" : line ? "blamed selected" : "asked"}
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
            {line ? (
              <button aria-pressed={number === asked} data-focus={number === asked || undefined}>
                {number}
              </button>
            ) : (
              number
            )}
          </td>
          <td class="text">
            {pieces ? <Pieces pieces={pieces} /> : line?.function}
            {line?.beside && <span class="badge">{line.beside}</span>}
          </td>
        </tr>
        {findings.map((finding) => (
          <tr>
            {indent > 0 && <td class="gutter" colSpan={indent} />}
            <td class="remark" colSpan={gutters.length + 2 - indent}>
              <FindingNote finding={finding} />
            </td>
          </tr>
        ))}
      </Fragment>
    );
  };

  return (
    <div class="source" ref={scroller} data-scrolls>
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
              {gutters.some(({ title }) => title === "Whole run") && ", except Whole run"}
              {report.function_lines && " · the trace keeps only each function's first line"}
              {!text.size && !report.imported && " · this file's text could not be read"}
            </td>
          </tr>
        </thead>
        <tbody>
          {runs.map(({ numbers, folded }, index) =>
            folded && !unfolded.has(numbers[0]!) ? (
              <tr class="fold" key={`fold ${index}`}>
                <td colSpan={gutters.length + 1} />
                <td>
                  <button onClick={() => unfold(numbers[0]!)}>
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
