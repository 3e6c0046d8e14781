import { useLayoutEffect, useMemo, useRef } from "preact/hooks";
import { Empty } from "../components/Layout";
import { Link } from "../components/Link";
import { time } from "../lib/format";
import { useKeys } from "../lib/keys";
import { clamp, descending, sum } from "../lib/math";
import { adjust, usePlace } from "../lib/place";
import type { Line, Report } from "../payload";
import { placeOf, useReport } from "../report";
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

function Lines() {
  const report = useReport();
  const { params } = usePlace();
  const files = useMemo(() => byFile(report), [report]);
  const open = files.find(({ file }) => report.files[file]!.path === params.file) ?? files[0]!;
  const selected = open.lines.find(({ line }) => `${line}` === params.line) ?? open.lines[0]!;
  const select = (line: Line | undefined) => line && adjust(placeOf(report, line)!.params);
  const move = (by: number) => () => {
    const ordered = [...open.lines].sort((a, b) => a.line - b.line);
    select(ordered[ordered.indexOf(selected) + by]);
  };
  const place = report.lines.indexOf(selected);
  const page = (by: number) => () => select(report.lines[place + by]);
  useKeys({ j: move(1), k: move(-1), n: page(1), p: page(-1) });
  return (
    <div class="blame">
      <div class="listing">
        <FileTabs files={files} open={open} />
        <Source key={open.file} lines={open.lines} selected={selected} onSelect={select} />
      </div>
      <aside class="detail" aria-label="Selected line">
        <div class="pager">
          <button class="icon" aria-label="Costlier line" disabled={place === 0} onClick={page(-1)}>
            ‹
          </button>
          <small title="Its place among all lines, by cost">#{place + 1}</small>
          <button
            class="icon"
            aria-label="Cheaper line"
            disabled={place === report.lines.length - 1}
            onClick={page(1)}
          >
            ›
          </button>
        </div>
        <LineDetail key={place} line={selected} />
      </aside>
    </div>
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
