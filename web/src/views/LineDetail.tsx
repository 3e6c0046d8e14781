import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { Stack, Swatch, type Tone } from "../components/Bars";
import { LineLink, LineText } from "../components/LineLink";
import { Link } from "../components/Link";
import { bytes, count, percent, time } from "../lib/format";
import { largest } from "../lib/math";
import type { Line, Measure, Named, Related } from "../payload";
import { atPeak, costOf, labelOf, pathBranches, perStep, useReport } from "../report";

interface Entry {
  label: ComponentChildren;
  below?: ComponentChildren;
  calls?: number;
  ms: Measure;
  tone: Tone;
}

const AT_FIRST = 5;

/** `[[8,64],[],[64]]` as `8×64, 64`. */
function sizes(shapes: string): string {
  return (shapes.match(/\d+(,\d+)*/g) ?? []).map((each) => each.replaceAll(",", "×")).join(", ");
}

function Section({ title, entries }: { title: string; entries: Entry[] }) {
  const [all, setAll] = useState(entries.length <= AT_FIRST + 1);
  if (!entries.length) return null;
  const max = largest(entries, ({ ms }) => ms);
  return (
    <section aria-label={title}>
      <h3>{title}</h3>
      <ul class="entries">
        {entries.slice(0, all ? undefined : AT_FIRST).map(({ label, below, calls, ms, tone }) => (
          <li>
            <span class="clip">{label}</span>
            <small>{calls !== undefined && `${count(calls)}×`}</small>
            <Stack parts={[{ label: tone, tone, value: ms }]} max={max} format={time} />
            <span class="figure">{time(ms)}</span>
            {below && <span class="below clip">{below}</span>}
          </li>
        ))}
      </ul>
      {!all && (
        <button class="link" onClick={() => setAll(true)}>
          {entries.length - AT_FIRST} more
        </button>
      )}
    </section>
  );
}

function Costs({ line }: { line: Line }) {
  const report = useReport();
  const costs: [string, Tone, Measure, (value: Measure) => string][] = [
    ["Forward", "forward", line.op_ms, time],
    ["Backward", "backward", line.backward_ms, time],
    ["Python", "python", line.python_ms, time],
    ["Device", "device", line.device_ms, time],
    ["Other threads", "data", line.beside_ms, time],
    ["Critical path", "bad", pathBranches(report) ? line.critical_ms : null, time],
    ["Fused, estimated", "other", line.estimated_ms || null, time],
    ["In the whole run", "other", line.run_ms, time],
    ["With callees", "other", line.callees.length ? line.inclusive_ms : null, time],
    ["Allocates", "memory", line.alloc_bytes, bytes],
    [atPeak(report), "memory", line.peak_bytes, bytes],
    ["Leaves behind", "bad", line.growth_bytes || null, bytes],
  ];
  return (
    <dl class="costs">
      {costs
        .filter(([, , value]) => value !== null)
        .map(([label, tone, value, format]) => (
          <div>
            <dt>
              <Swatch tone={tone}>{label}</Swatch>
            </dt>
            <dd>{format(value)}</dd>
          </div>
        ))}
    </dl>
  );
}

export function LineDetail({ line }: { line: Line }) {
  const report = useReport();
  const named = ({ name, calls, ms }: Named, tone: Tone): Entry => ({
    label: <code title={name}>{name}</code>,
    calls,
    ms,
    tone,
  });
  const related = ({ other, ms }: Related): Entry => ({
    label: <LineLink line={report.lines[other]!} />,
    below: <LineText line={report.lines[other]!} />,
    ms,
    tone: "other",
  });
  const ops = line.ops.map((op) => named(op, op.backward ? "backward" : "forward"));
  const shapes = line.shapes.map((op) => ({
    ...named(op, "other"),
    below: <code title={op.shapes}>{sizes(op.shapes)}</code>,
  }));
  const modules = line.modules.map(({ name, ms }) => ({
    label: (
      <Link class="where" to={{ view: "modules", params: { q: name } }} title={name}>
        {name}
      </Link>
    ),
    ms,
    tone: "optimizer",
  }));
  const threads = line.threads.map(({ name, ms }) => ({
    label: name,
    ms,
    tone: name === "loop" ? "forward" : "data",
  }));
  const ms = costOf(report, line);
  const isBeside = !report.device_bound && !line.total_ms && !!line.beside_ms;
  const share = percent(ms, report.steps.mean_ms);
  return (
    <>
      <h2 title={report.files[line.file]!.path}>{labelOf(report, line)}</h2>
      <p class="note">in {line.function}</p>
      <p class="total">
        {ms === null && line.run_ms !== null ? (
          <>
            <b>{time(line.run_ms)}</b> in the whole run, and in no recorded step
          </>
        ) : (
          <>
            <b>{time(ms)}</b> {report.device_bound && "on the GPU "}
            {perStep(report)}
            {isBeside ? <span class="badge">{line.beside}</span> : ` (${share})`}
          </>
        )}
      </p>
      <Costs line={line} />
      {threads.length > 1 && <Section title="Threads" entries={threads} />}
      {threads.length > 1 && <p class="note">The lists below are of all threads.</p>}
      <Section title="Operators" entries={ops} />
      <Section title="Kernels" entries={line.kernels.map((kernel) => named(kernel, "device"))} />
      <Section title="Modules" entries={modules} />
      <Section title="Callers" entries={line.callers.map(related)} />
      <Section title="Callees" entries={line.callees.map(related)} />
      <Section title="Input shapes" entries={shapes} />
      {ops.length > 0 && !shapes.length && (
        <p class="note aside">
          For input shapes, record with{" "}
          <code>{report.imported ? "record_shapes=True" : "--shapes"}</code>.
        </p>
      )}
    </>
  );
}
