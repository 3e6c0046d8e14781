import { useMemo, useState } from "preact/hooks";
import { Legend } from "../components/Bars";
import { Chart, type Series } from "../components/Chart";
import { Choice } from "../components/Controls";
import { Card } from "../components/Layout";
import { bytes, count, time } from "../lib/format";
import { useReport } from "../report";

const HEIGHT = 170;
const STEP_LEGEND = [
  { label: "recorded", tone: "backward" },
  { label: "warm-up", tone: "other" },
];
const MEMORY_LEGEND = [
  { label: "peak", tone: "memory" },
  { label: "at the step's end", tone: "optimizer" },
];

export function StepHistory() {
  const { step, ms, state } = useReport().history;
  const series = useMemo((): Series[] => {
    const only = (wanted: string) => ms.map((value, i) => (state[i] === wanted ? value : null));
    const steady = ms.map((value, i) => (state[i] === "warm-up" ? null : value));
    return [
      { values: steady, tone: "forward", style: "area" },
      { values: only("recorded"), tone: "backward", style: "dots" },
      { values: only("warm-up"), tone: "other", style: "dots", mayOverflow: true },
    ];
  }, [ms]);
  if (step.length < 2) return null;
  return (
    <Card title="Step time" note={<Legend parts={STEP_LEGEND} />}>
      <Chart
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
          </>
        )}
      />
    </Card>
  );
}

export function MemoryHistory() {
  const devices = useReport().history.memory;
  const [chosen, choose] = useState("");
  const memory = devices.find(({ device }) => device === chosen) ?? devices[0];
  const series = useMemo(
    (): Series[] => [
      { values: memory?.peak_bytes ?? [], tone: "memory", style: "area" },
      { values: memory?.live_bytes ?? [], tone: "optimizer", style: "line" },
    ],
    [memory],
  );
  if (!memory || memory.step.length < 2) return null;
  const names = devices.map(({ device }) => device);
  const note = (
    <>
      <Legend parts={MEMORY_LEGEND} />
      <Choice label="Device" options={names} value={memory.device} onChange={choose} />
    </>
  );
  return (
    <Card title="Memory over the run" note={note}>
      <Chart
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
          </>
        )}
      />
    </Card>
  );
}
