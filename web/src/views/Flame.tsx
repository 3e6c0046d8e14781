import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { Legend } from "../components/Bars";
import { Button, Choice, Search, Switch } from "../components/Controls";
import { Empty } from "../components/Layout";
import { Hovered, Selection } from "../components/Selection";
import type { Pointer } from "../components/Tooltip";
import { blank, boxPainter, outline, ROW, type Box } from "../lib/canvas";
import { percent, time } from "../lib/format";
import { useKeys } from "../lib/keys";
import { clamp, descending, largest, matches } from "../lib/math";
import { adjust, usePlace } from "../lib/place";
import { useWidth } from "../lib/size";
import { palette, useDark } from "../lib/theme";
import { lineAt, perStep, useReport } from "../report";
import { inView, layOut, matchedMs, type Frame } from "./flameLayout";

const NARROWEST = 0.4;
const LEGIBLE_PIXELS = 40;
const KINDS = {
  user: "your code",
  library: "library",
  module: "module",
  forward: "operator",
  backward: "backward",
};

function Graph() {
  const report = useReport();
  const { flame } = report;
  const { params } = usePlace();
  const costs = flame.device_ms ? ["host", "device"] : ["host"];
  const cost =
    costs.find((each) => each === params.cost) ?? costs.at(report.device_bound ? -1 : 0)!;
  const fold = params.layers !== "apart";
  const [whole, ofBackward] =
    cost === "host" ? [flame.ms, flame.backward_ms] : [flame.device_ms!, flame.device_backward_ms!];
  const backward = !!params.backward && ofBackward[0]! > 0;
  const frames = useMemo(
    () => layOut(flame, backward ? ofBackward : whole, fold),
    [cost, backward, fold],
  );
  const at = (id: string | undefined) => (frames[Number(id)]?.ms ? frames[Number(id)] : undefined);
  const [root, selected] = [frames[0]!, at(params.select)];
  const zoom = at(params.zoom) ?? root;

  const scroller = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const width = useWidth(scroller);
  const dark = useDark();
  const [hover, setHover] = useState<(Pointer & { frame: Frame }) | null>(null);
  const shown = useMemo(() => inView(zoom, (NARROWEST * zoom.ms) / width), [zoom, width]);

  const lineOf = (frame: Frame | undefined) => lineAt(report, frame && flame.line[frame.id]);
  const isFrame = ({ id }: Frame) => ["user", "library"].includes(flame.kind[id]!);
  const sourceOf = (frame: Frame) => (isFrame(frame) && lineOf(frame)?.source) || "";
  const isMatch = (frame: Frame) => matches(params.q ?? "", frame.name, sourceOf(frame));
  const matched = useMemo(() => matchedMs(root, isMatch), [root, params.q]);
  const found = useMemo(
    () => (params.q ? descending(inView(root, 0).filter(isMatch), ({ ms }) => ms) : []),
    [root, params.q],
  );
  const boxOf = ({ start, ms, depth }: Frame): Box =>
    depth <= zoom.depth
      ? { x: 0, y: depth * ROW, width }
      : {
          x: ((start - zoom.start) / zoom.ms) * width,
          y: depth * ROW,
          width: (ms / zoom.ms) * width,
        };

  useLayoutEffect(() => {
    const colour = palette();
    const height = (largest(shown, ({ depth }) => depth) + 1) * ROW;
    const context = blank(canvas.current!, width, height, colour);
    const paint = boxPainter(context, colour);
    for (const frame of shown) {
      const label = () => [sourceOf(frame), frame.name].filter(Boolean).join("  ·  ");
      const faded = params.q ? !isMatch(frame) : frame.depth < zoom.depth;
      paint(boxOf(frame), flame.kind[frame.id]!, label, faded);
    }
    if (selected && shown.includes(selected)) outline(context, boxOf(selected), colour);
  }, [shown, selected, params.q, dark]);

  useLayoutEffect(() => {
    const box = scroller.current!;
    const y = (selected?.depth ?? 0) * ROW;
    box.scrollTop = clamp(box.scrollTop, y + 3 * ROW - box.clientHeight, y);
  }, [selected]);

  const under = ({ offsetX, offsetY }: MouseEvent) =>
    shown.find((frame) => {
      const { x, y, width } = boxOf(frame);
      return offsetY >= y && offsetY < y + ROW && offsetX >= x && offsetX <= x + width;
    });
  const zoomTo = (frame: Frame | undefined) =>
    frame && adjust({ zoom: frame === root ? undefined : `${frame.id}`, select: `${frame.id}` });
  const move = (next: (frame: Frame) => Frame | null | undefined) => () => {
    const frame = selected ? next(selected) : zoom;
    if (frame && shown.includes(frame)) adjust({ select: `${frame.id}` });
    else if (frame) adjust({ select: `${frame.id}`, zoom: `${frame.parent!.id}` });
  };
  const showMatch = (frame: Frame) => {
    // The widest view in which its label can be read.
    let around = frame;
    while (around.parent && (frame.ms / around.parent.ms) * width >= LEGIBLE_PIXELS)
      around = around.parent;
    adjust({ select: `${frame.id}`, zoom: around === root ? undefined : `${around.id}` });
  };
  const sibling = (by: number) =>
    move((frame) => frame.parent?.children[frame.parent.children.indexOf(frame) + by]);
  const reset = () => adjust({ zoom: undefined, select: undefined });
  useKeys({
    ArrowUp: move((frame) => frame.parent),
    ArrowDown: move((frame) => frame.children[0]),
    ArrowLeft: sibling(-1),
    ArrowRight: sibling(1),
    Enter: () => zoomTo(selected),
    Escape: reset,
  });

  const figures = (frame: Frame) => (
    <span>
      <b>{time(frame.ms)}</b>, {percent(frame.ms, root.ms)} of {backward ? "backward" : "all"}
    </span>
  );
  const hint = [
    `${cost === "host" ? "Host time" : "Kernel time, by what launched it,"} ${perStep(report)}.`,
    report.lines.length
      ? "Backward hangs under the forward line that caused it."
      : "There are no Python stacks, so operators are under their phase.",
    "Click a frame to zoom in.",
  ].join(" ");
  const legend = Object.entries(KINDS)
    .filter(([kind]) => shown.some(({ id }) => flame.kind[id] === kind))
    .map(([kind, label]) => ({ label, tone: `fill-${kind}` }));
  return (
    <div class="graph">
      <div class="toolbar">
        <Choice label="Cost" options={costs} value={cost} onChange={(cost) => adjust({ cost })} />
        {ofBackward[0]! > 0 && <Switch param="backward">Backward only</Switch>}
        {flame.kind.includes("module") && (
          <button
            aria-pressed={fold}
            onClick={() => adjust({ layers: fold ? "apart" : undefined })}
          >
            Fold repeated layers
          </button>
        )}
        <Button disabled={zoom === root} onClick={reset}>
          Reset zoom
        </Button>
        <Search label="Search frames" matches={found} current={selected} onShow={showMatch}>
          : <b>{time(matched)}</b>, {percent(matched, root.ms)}
        </Search>
        <span class="note">
          <Legend parts={legend} />
        </span>
      </div>
      <div class="canvas" ref={scroller} data-scrolls>
        <canvas
          ref={canvas}
          tabIndex={0}
          data-focus
          role="application"
          aria-label="Flame graph. Arrow keys select a frame, and Enter zooms to it."
          onClick={(event) => zoomTo(under(event))}
          onMouseMove={(event) => {
            const frame = under(event);
            setHover(frame ? { frame, clientX: event.clientX, clientY: event.clientY } : null);
          }}
          onMouseLeave={() => setHover(null)}
        />
      </div>
      {hover && (
        <Hovered at={hover} name={hover.frame.name} line={lineOf(hover.frame)}>
          {figures(hover.frame)}
        </Hovered>
      )}
      <Selection name={selected?.name} line={lineOf(selected)} hint={hint}>
        {selected && figures(selected)}
      </Selection>
    </div>
  );
}

export function FlameGraph() {
  const { flame } = useReport();
  if (flame.ms[0] || flame.device_ms?.[0]) return <Graph />;
  return (
    <Empty title="Nothing to draw">
      No step was recorded. Run for more steps, or record all of them with <code>--all-steps</code>.
    </Empty>
  );
}
