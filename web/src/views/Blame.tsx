import { useLayoutEffect, useMemo, useRef } from "preact/hooks";
import { Button, Search } from "../components/Controls";
import { Empty } from "../components/Layout";
import { LineLink } from "../components/LineLink";
import { Link } from "../components/Link";
import { time } from "../lib/format";
import { useKeys } from "../lib/keys";
import { clamp, descending, matches, sum } from "../lib/math";
import { adjust, usePlace } from "../lib/place";
import type { Line, Report } from "../payload";
import { labelOf, placeOf, useReport } from "../report";
import { LineDetail } from "./LineDetail";
import { Source } from "./Source";

interface Blamed {
  file: number;
  lines: Line[];
  ms: number;
}

function byFile(report: Report): Blamed[] {
  const files = report.files.map((_, file): Blamed => ({ file, lines: [], ms: 0 }));
  for (const line of report.lines) files[line.file]!.lines.push(line);
  for (const each of files)
    each.ms = sum(each.lines, (line) => (report.device_bound ? line.device_ms : line.total_ms));
  const used = files.filter(({ lines }) => lines.length);
  return descending(used, ({ ms }) => ms);
}

function FileTabs({ files, open }: { files: Blamed[]; open: Blamed }) {
  const report = useReport();
  const strip = useRef<HTMLElement>(null);
  useLayoutEffect(() => {
    const tab = strip.current!.querySelector<HTMLElement>("[aria-current]")!;
    const { scrollLeft, clientWidth } = strip.current!;
    const [left, right] = [tab.offsetLeft, tab.offsetLeft + tab.offsetWidth];
    strip.current!.scrollLeft = clamp(scrollLeft, right - clientWidth, left);
  }, [open]);
  return (
    <nav class="files" aria-label="Files" ref={strip}>
      {files.map((each) => {
        const { name, path } = report.files[each.file]!;
        return (
          <Link to={placeOf(report, each.lines[0]!)!} current={each === open} title={path}>
            {name} {each.ms > 0 && <small>{time(each.ms)}</small>}
          </Link>
        );
      })}
    </nav>
  );
}

/** The end of a path is enough, where only one file has it. */
function fileNamed(report: Report, files: Blamed[], name: string): Blamed | undefined {
  const pathOf = ({ file }: Blamed) => report.files[file]!.path;
  const exact = files.find((each) => pathOf(each) === name);
  if (exact) return exact;
  const ending = files.filter((each) => `/${pathOf(each)}`.endsWith(`/${name}`));
  return ending.length === 1 ? ending[0] : undefined;
}

function Pager({ place, onTurn }: { place: number; onTurn: (by: number) => void }) {
  const last = useReport().lines.length - 1;
  return (
    <div class="pager">
      <Button class="icon" label="Costlier line" disabled={place === 0} onClick={() => onTurn(-1)}>
        ‹
      </Button>
      <small title="Its place among all lines, by cost">#{place + 1}</small>
      <Button class="icon" label="Cheaper line" disabled={place === last} onClick={() => onTurn(1)}>
        ›
      </Button>
    </div>
  );
}

function Lacking({ title, children }: { title: string; children: string }) {
  const report = useReport();
  const trimmed = report.warnings.some(({ id }) => id === "page-trimmed");
  return (
    <div role="alert">
      <Empty title={title}>
        {children} The link may be from another run
        {trimmed && ", or the line among the cheapest, which this page leaves out"}. The costliest
        line here is <LineLink line={report.lines[0]!} />.
      </Empty>
    </div>
  );
}

function Listing({ files, open }: { files: Blamed[]; open: Blamed }) {
  const report = useReport();
  const { params } = usePlace();
  const number = params.line ? Number(params.line) : open.lines[0]!.line;
  const selected = open.lines.find(({ line }) => line === number);
  const select = (line: Line | undefined) => line && adjust(placeOf(report, line)!.params);
  const ordered = [...open.lines].sort((a, b) => a.line - b.line);
  const place = selected ? report.lines.indexOf(selected) : -1;
  const turn = (by: number) => select(report.lines[place + by]);
  useKeys({
    j: () => select(ordered.find(({ line }) => !(line <= number))),
    k: () => select(ordered.findLast(({ line }) => line < number)),
    ...(!params.q && { n: () => turn(1), p: () => turn(-1) }),
  });
  const found = report.lines.filter(
    (line) => params.q && matches(params.q, line.source, line.function, labelOf(report, line)),
  );
  return (
    <div class="blame">
      <div class="listing">
        <div class="above toolbar">
          <FileTabs files={files} open={open} />
          <Search label="Search lines" matches={found} current={selected} onShow={select} />
        </div>
        <Source key={open.file} lines={open.lines} number={number} onSelect={select} />
      </div>
      <aside class="detail" aria-label="Selected line" data-scrolls tabIndex={0}>
        {selected ? (
          <>
            <Pager place={place} onTurn={turn} />
            <LineDetail key={place} line={selected} />
          </>
        ) : (
          <Lacking title={`Nothing at ${report.files[open.file]!.name}:${params.line}`}>
            This run has no cost on that line.
          </Lacking>
        )}
      </aside>
    </div>
  );
}

function Lines() {
  const report = useReport();
  const { file, line } = usePlace().params;
  const files = useMemo(() => byFile(report), [report]);
  const open = file ? fileNamed(report, files, file) : files[0];
  if (open) return <Listing files={files} open={open} />;
  return (
    <Lacking title={`Nothing at ${[file, line].filter(Boolean).join(":")}`}>
      This run has no cost in that file.
    </Lacking>
  );
}

export function Blame() {
  const report = useReport();
  if (report.lines.length) return <Lines />;
  return (
    <Empty title="No source lines">
      {report.imported ? (
        <>
          This trace has no Python stacks. Record with <code>torchblame run train.py</code> for
          exact lines, or give torch.profiler <code>with_stack=True</code> for functions.
        </>
      ) : (
        <>
          No stacks were recorded. Run again without <code>--no-stacks</code>, for enough steps to
          reach the schedule's first window.
        </>
      )}
    </Empty>
  );
}
