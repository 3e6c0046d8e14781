import { useMemo } from "preact/hooks";
import { Legend } from "../components/Bars";
import { Chart, type Series } from "../components/Chart";
import { Choice } from "../components/Controls";
import { Card } from "../components/Layout";
import { LineLink, LineText } from "../components/LineLink";
import { bytes, count, time } from "../lib/format";
import { adjust, usePlace, type Place } from "../lib/place";
import type { Line } from "../payload";
import { labelOf, lineAt, placeOf, useReport } from "../report";

const HEIGHT = 170;
const LISTED_SPIKES = 5;
const STEP_LEGEND = [
  { label: "recorded", tone: "backward" },
  { label: "warm-up", tone: "other" },
];
const MEMORY_LEGEND = [
  { label: "each step's peak", tone: "memory" },
  { label: "at its end", tone: "optimizer" },
];

const SPIKE = { label: "spike: click for its line", tone: "bad" };

function LeadsTo({ line }: { line: Line | null | undefined }) {
  const report = useReport();
  if (!line) return null;
  return (
    <>
      <div class="note">Click for {labelOf(report, line)}</div>
      <div class="clip">
        <LineText line={line} />
      </div>
    </>
  );
}

export function StepHistory() {
  const report = useReport();
  const { step, ms, state } = report.history;
  const spikes = report.history.spikes
    .map((spike) => ({ at: step.indexOf(spike.step), line: lineAt(report, spike.line)! }))
    .filter(({ at, line }) => at >= 0 && line);
  const lines = new Map(spikes.map(({ at, line }) => [at, line]));
  const series = useMemo((): Series[] => {
    const only = (wanted: string) => ms.map((value, i) => (state[i] === wanted ? value : null));
    const steady = ms.map((value, i) => (state[i] === "warm-up" ? null : value));
    return [
      { values: steady, tone: "forward", style: "area" },
      { values: only("recorded"), tone: "backward", style: "dots" },
      { values: only("warm-up"), tone: "other", style: "dots", mayOverflow: true },
      { values: ms.map((value, i) => (lines.has(i) ? value : null)), tone: "bad", style: "dots" },
    ];
  }, [ms]);
  if (step.length < 2) return null;
  return (
    <Card
      title="Step time"
      note={<Legend parts={spikes.length ? [...STEP_LEGEND, SPIKE] : STEP_LEGEND} />}
    >
      <Chart
        id="steps-zoom"
        targets={new Map(spikes.map(({ at, line }) => [at, placeOf(report, line)!]))}
        label="The time of each step"
        height={HEIGHT}
        x={step}
        series={series}
        xFormat={count}
        yFormat={time}
        wholeX
        tip={(i) => (
          <>
            <b>{time(ms[i])}</b> step {count(step[i])}, {state[i]}
            <LeadsTo line={lines.get(i)} />
          </>
        )}
      />
      {spikes.length > 0 && (
        <ul class="spikes note" aria-label="The longest spikes">
          {spikes.slice(0, LISTED_SPIKES).map(({ at, line }) => (
            <li>
              Step {count(step[at])}, {time(ms[at])}: <LineLink line={line} />
            </li>
          ))}
        </ul>
      )}
    </Card>
  );
}

export function MemoryHistory() {
  const report = useReport();
  const devices = report.history.memory;
  const chosen = usePlace().params.device;
  const choose = (device: string) => adjust({ device });
  const memory = devices.find(({ device }) => device === chosen) ?? devices[0];
  const series = useMemo(
    (): Series[] => [
      { values: memory?.peak_bytes ?? [], tone: "memory", style: "area" },
      { values: memory?.live_bytes ?? [], tone: "optimizer", style: "line" },
    ],
    [memory],
  );
  if (!memory || memory.step.length < 2) return null;
  const peak = report.memory.find(({ device }) => device === memory.device);
  const [top, line] = [memory.step.indexOf(peak?.peak_step ?? -1), lineAt(report, peak?.peak_line)];
  const targets = new Map<number, Place>(top >= 0 && line ? [[top, placeOf(report, line)!]] : []);
  const names = devices.map(({ device }) => device);
  const note = (
    <>
      <Legend parts={MEMORY_LEGEND} />
      <Choice label="Device" options={names} value={memory.device} onChange={choose} />
    </>
  );
  return (
    <Card title="Tensor memory over the run" note={note}>
      <Chart
        id="memory-zoom"
        targets={targets}
        label={`Memory on ${memory.device} in each step`}
        height={HEIGHT}
        x={memory.step}
        series={series}
        xFormat={count}
        yFormat={bytes}
        wholeX
        binaryY
        tip={(i) => (
          <>
            Step {count(memory.step[i])}: peak <b>{bytes(memory.peak_bytes[i])}</b>, at its end{" "}
            <b>{bytes(memory.live_bytes[i])}</b>
            {i === top && <LeadsTo line={line} />}
          </>
        )}
      />
    </Card>
  );
}
