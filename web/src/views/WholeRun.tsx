import { Split } from "../components/Bars";
import { Choice } from "../components/Controls";
import { Card, Empty } from "../components/Layout";
import { useLineColumns } from "../components/LineColumns";
import { Link } from "../components/Link";
import { figure, heat, Table, type Column } from "../components/Table";
import { count, percent, time } from "../lib/format";
import { adjust, usePlace } from "../lib/place";
import type { Budget, LongStep, SampledLine, Span } from "../payload";
import { useReport } from "../report";
import { StepHistory } from "./History";

const IN_OVERVIEW = 4;
const LEAST_IN_OVERVIEW = 0.02;
const TONES: Record<string, string> = {
  "start-up": "other",
  train: "forward",
  validate: "optimizer",
  test: "device",
  predict: "python",
  "between stages": "backward",
  exit: "muted",
};

function Parts({ budget }: { budget: Budget }) {
  const parts = budget.parts.map(({ name, ms }) => ({
    label: name,
    tone: TONES[name] ?? "memory",
    value: ms,
  }));
  return <Split parts={parts} format={time} />;
}

function Lines({ span, lines = span.lines }: { span: Span; lines?: SampledLine[] }) {
  const { columns, target } = useLineColumns<SampledLine>();
  const share: Column<SampledLine> = {
    title: "Share",
    class: "figure quiet",
    hint: "~ marks a figure from few samples, which may be more than 5% off",
    cell: ({ ms, rough }) => (rough ? "~" : "") + percent(ms, span.ms),
  };
  const all = [...columns, heat("Time", lines, (row) => row.ms, time, "forward"), share];
  return <Table id="run" rows={lines} columns={all} target={target} limit={15} />;
}

function LongSteps({ steps }: { steps: LongStep[] }) {
  const { columns, target } = useLineColumns<LongStep>();
  if (!steps.length) return null;
  const name = ({ stage, step, rank }: LongStep) =>
    `${stage} ${count(step)}${rank === null ? "" : `, rank ${rank}`}`;
  const all: Column<LongStep>[] = [
    { title: "Step", cell: name },
    ...columns,
    figure("On the line", (row) => row.line_ms, time),
    heat("Step time", steps, (row) => row.ms, time, "bad"),
    figure("Usual", (row) => row.usual_ms, time),
  ];
  return (
    <Card title="Long steps" note="each with its costliest line">
      <Table id="long" rows={steps} columns={all} target={target} limit={8} />
    </Card>
  );
}

/** For the overview. */
export function WholeRunSummary() {
  const { budget } = useReport();
  if (!budget) return null;
  const [span] = budget.spans;
  const lines = span?.lines.filter(({ ms }) => ms >= LEAST_IN_OVERVIEW * span.ms) ?? [];
  const note = (
    <>
      {time(budget.ms)} <Link to={{ view: "run", params: {} }}>See all</Link>
    </>
  );
  return (
    <Card title={budget.title} note={note}>
      <Parts budget={budget} />
      {span && lines.length > 0 && (
        <>
          <h3>Costliest lines, {span.name}</h3>
          <Lines span={span} lines={lines.slice(0, IN_OVERVIEW)} />
        </>
      )}
    </Card>
  );
}

export function WholeRun() {
  const { budget, imported } = useReport();
  const { params } = usePlace();
  if (!budget)
    return (
      <Empty title="Only the recorded steps are known">
        {imported ? "A trace is an excerpt of a run." : "Nothing here covers the whole run."} To see
        start-up, evaluation and saving too, record with <code>torchblame run train.py</code>.
      </Empty>
    );
  const span = budget.spans.find(({ name }) => name === params.part) ?? budget.spans[0];
  const names = budget.spans.map(({ name }) => name);
  const choose = (part: string) => adjust({ part });
  return (
    <div class="column">
      <Card title="From start to exit" note={time(budget.ms)}>
        <Parts budget={budget} />
      </Card>
      {span && (
        <Card
          title={`Lines, of ${time(span.ms)}`}
          note={<Choice label="Part" options={names} value={span.name} onChange={choose} />}
        >
          <Lines key={span.name} span={span} />
        </Card>
      )}
      <LongSteps steps={budget.long_steps} />
      <StepHistory />
    </div>
  );
}
