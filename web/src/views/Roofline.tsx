import { Legend } from "../components/Bars";
import { Choice } from "../components/Controls";
import { Card, Empty, Stat } from "../components/Layout";
import { useLineColumns } from "../components/LineColumns";
import { LineLink } from "../components/LineLink";
import { Link } from "../components/Link";
import { figure, heat, Table, type Column } from "../components/Table";
import { byteRate, flopRate, flops, percent, time } from "../lib/format";
import { adjust, usePlace } from "../lib/place";
import type { Rate, Roofline } from "../payload";
import { lineAt, perStep, useReport } from "../report";
import { LIMIT_TONES, RooflinePlot } from "./RooflinePlot";

const LISTS = ["lines", "modules", "operators"] as const;
const DOTS = 200;
const LEGEND = Object.entries(LIMIT_TONES).map(([limit, tone]) => ({
  label: `limited by ${limit}`,
  tone,
}));

function Figures({ roofline: { peak, mfu, flops_per_s } }: { roofline: Roofline }) {
  const roof = peak?.roofs.find(({ main }) => main);
  return (
    <dl class="stats">
      {mfu !== null && <Stat label="Model FLOPs utilisation" value={percent(mfu, 1)} />}
      {!!flops_per_s && <Stat label="Model FLOPs over the step" value={flopRate(flops_per_s)} />}
      {roof && <Stat label={peak!.name} value={flopRate(roof.flops_per_s)} note={roof.dtype} />}
      {!!peak?.bytes_per_s && <Stat label="Memory bandwidth" value={byteRate(peak.bytes_per_s)} />}
    </dl>
  );
}

function Rates({ roofline }: { roofline: Roofline }) {
  const report = useReport();
  const { params } = usePlace();
  const byLine = useLineColumns<Rate>();
  const options = LISTS.filter((list) => roofline[list].length);
  const show = options.find((list) => list === params.show) ?? options[0]!;
  const rates = roofline[show];
  const toModule = ({ name }: Rate) => ({ view: "modules", params: { q: name } });
  const names: Record<typeof show, Column<Rate>[]> = {
    lines: byLine.columns,
    modules: [
      {
        title: "Module",
        class: "wide",
        cell: (rate) => (
          <Link class="where" to={toModule(rate)}>
            {rate.name}
          </Link>
        ),
      },
    ],
    operators: [
      { title: "Operator", class: "wide", cell: ({ name }) => <code title={name}>{name}</code> },
      {
        title: "Costliest line",
        value: (rate) => rate.line,
        cell: (rate) => <LineLink line={lineAt(report, rate.line)} />,
      },
    ],
  };
  const target = show === "modules" ? toModule : byLine.target;
  const columns: Column<Rate>[] = [
    ...names[show],
    heat("Time", rates, (rate) => rate.ms, time, roofline.on_device ? "device" : "forward"),
    figure("Compute", (rate) => rate.flops_per_s, flopRate),
    figure("Memory", (rate) => rate.bytes_per_s, byteRate),
    figure("FLOPs a byte", (rate) => rate.intensity, flops),
    {
      title: "Limited by",
      class: "figure quiet",
      value: (rate) => rate.limited_by,
      cell: (rate) => rate.limited_by,
    },
    figure(
      "Of its roof",
      (rate) => rate.share_of_peak,
      (share) => percent(share, 1),
    ),
  ];
  const dots = rates.filter((rate) => rate.intensity && rate.flops_per_s).slice(0, DOTS);
  const note = (
    <>
      a dot's area is its time
      <Legend parts={LEGEND} />
      <Choice label="List" options={options} value={show} onChange={(show) => adjust({ show })} />
    </>
  );
  return (
    <div class="column">
      <Figures roofline={roofline} />
      <Card title="Roofline" note={note}>
        {dots.length > 0 && (
          <RooflinePlot key={show} peak={roofline.peak} rates={dots} target={target} />
        )}
        {!roofline.peak && (
          <p class="note aside">
            This hardware's limits are unknown. For the roofs, report with{" "}
            <code>--peak-tflops</code> and <code>--peak-bandwidth</code>.
          </p>
        )}
      </Card>
      <Card title="Rates" note={`${perStep(report)}, of the operators whose work is counted`}>
        <Table id={show} rows={rates} columns={columns} sort="sort" target={target} limit={20} />
      </Card>
    </div>
  );
}

export function RooflineView() {
  const { roofline, imported } = useReport();
  if (roofline && LISTS.some((list) => roofline[list].length)) return <Rates roofline={roofline} />;
  return (
    <Empty title="No input shapes">
      FLOPs and bytes are counted from operators' shapes. Record with{" "}
      <code>{imported ? "record_shapes=True" : "--shapes"}</code>.
    </Empty>
  );
}
