import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import uPlot from "uplot";
import { largest } from "../lib/math";
import { adjust, go, usePlace, type Place } from "../lib/place";
import { useWidth } from "../lib/size";
import { palette, useDark } from "../lib/theme";
import type { Tone } from "./Bars";
import { Tooltip, type Pointer } from "./Tooltip";

export interface Series {
  values: (number | null)[];
  tone: Tone;
  style: "area" | "stairs" | "line" | "dashes" | "dots";
  /** Left off the chart where it would flatten the other series. */
  mayOverflow?: boolean;
}

export interface Band {
  from: number;
  to: number;
  tone: Tone;
  label: string;
}

interface Props {
  /** The place's parameter that keeps its zoom. */
  id: string;
  label: string;
  height: number;
  x: number[];
  /** Keep the same array between renders: a new one builds the chart again. */
  series: Series[];
  xFormat: (value: number) => string;
  yFormat: (value: number) => string;
  wholeX?: boolean;
  binaryY?: boolean;
  bands?: Band[];
  tip: (index: number) => ComponentChildren;
  /** The points that lead somewhere, by their index. They draw the pointer from a little way off. */
  targets?: Map<number, Place>;
}

const REACH_PIXELS = 12;

const WHOLE = Array.from({ length: 27 }, (_, i) => [1, 2, 5][i % 3]! * 10 ** Math.floor(i / 3));
const BINARY = Array.from({ length: 50 }, (_, i) => 2 ** i);

function drawBands(plot: uPlot, bands: Band[], colour: (name: string) => string): void {
  const { ctx, bbox } = plot;
  const ratio = uPlot.pxRatio;
  ctx.save();
  ctx.font = `${11 * ratio}px ${colour("sans")}`;
  ctx.textAlign = "left";
  ctx.textBaseline = "top";
  for (const { from, to, tone, label } of bands) {
    const left = Math.max(bbox.left, plot.valToPos(from, "x", true));
    const width = Math.min(bbox.left + bbox.width, plot.valToPos(to, "x", true)) - left;
    if (width <= 0) continue;
    ctx.fillStyle = colour(tone);
    ctx.fillRect(left, bbox.top, width, 3 * ratio);
    ctx.globalAlpha = 0.07;
    ctx.fillRect(left, bbox.top, width, bbox.height);
    ctx.globalAlpha = 1;
    ctx.fillStyle = colour("muted");
    if (ctx.measureText(label).width + 8 * ratio < width)
      ctx.fillText(label, left + 4 * ratio, bbox.top + 7 * ratio);
  }
  ctx.restore();
}

function ceiling(series: Series[]): number {
  const scaling = series.filter(({ mayOverflow }) => !mayOverflow).flatMap(({ values }) => values);
  return 3 * largest(scaling, (value) => value) || Infinity;
}

/** Whether a value that may overflow is drawn. */
export const fits = (series: Series[], value: number) => value <= ceiling(series);

function fitted(series: Series[]): (number | null)[][] {
  const most = ceiling(series);
  return series.map(({ values }) => values.map((value) => (value! > most ? null : value)));
}

function pointNear(plot: uPlot, { x, targets }: Props, pixel: number): number {
  const away = (index: number) => Math.abs(plot.valToPos(x[index]!, "x") - pixel);
  const near = [...(targets?.keys() ?? [])].filter((index) => away(index) <= REACH_PIXELS);
  return near.sort((a, b) => away(a) - away(b))[0] ?? plot.posToIdx(pixel);
}

function options(props: Props, width: number, zoom: string | undefined): uPlot.Options {
  const colour = palette();
  const [from = 0, to = 0] = zoom?.split("_").map(Number) ?? [];
  const zoomIn = (plot: uPlot) => {
    const { left, width } = plot.select;
    const ends = [left, left + width].map((pixel) => +plot.posToVal(pixel, "x").toPrecision(7));
    if (width > 0) adjust({ [props.id]: ends.join("_") });
  };
  const axis = (format: (value: number) => string): uPlot.Axis => ({
    stroke: colour("muted"),
    font: `11px ${colour("sans")}`,
    ticks: { show: false },
    grid: { stroke: colour("grid"), width: 1 },
    values: (_, splits) => splits.map(format),
  });
  const series = props.series.map(({ tone, style }): uPlot.Series => ({
    stroke: colour(tone),
    width: 1.5,
    spanGaps: true,
    dash: style === "dashes" ? [6, 4] : undefined,
    fill: style === "area" || style === "stairs" ? `${colour(tone)}26` : undefined,
    points: { show: style === "dots" || props.x.length === 1, size: 6, fill: colour(tone) },
    ...(style === "dots" && { paths: () => null }),
    ...(style === "stairs" && { paths: uPlot.paths.stepped!({ align: 1 }) }),
  }));
  return {
    width,
    height: props.height,
    padding: [8, 20, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { setScale: false, dist: 4 } },
    scales: {
      x: {
        time: false,
        range: (_, min, max) =>
          from < to ? [from, to] : min < max ? [min, max] : [min - 1, min + 1],
      },
      y: { range: (_, __, max) => [0, (max || 1) * 1.12] },
    },
    axes: [
      {
        ...axis(props.xFormat),
        size: 26,
        space: 70,
        grid: { show: false },
        ...(props.wholeX && { incrs: WHOLE }),
      },
      { ...axis(props.yFormat), size: 62, space: 34, ...(props.binaryY && { incrs: BINARY }) },
    ],
    series: [{}, ...series],
    hooks: {
      drawAxes: [(plot) => drawBands(plot, props.bands ?? [], colour)],
      setSelect: [zoomIn],
    },
  };
}

/** A curve. Dragging zooms in, and a double click zooms out. */
export function Chart(props: Props) {
  const box = useRef<HTMLDivElement>(null);
  const width = useWidth(box);
  const dark = useDark();
  const zoom = usePlace().params[props.id];
  const [hover, setHover] = useState<(Pointer & { index: number }) | null>(null);

  useLayoutEffect(() => {
    if (!width) return;
    const data = [props.x, ...fitted(props.series)] as uPlot.AlignedData;
    const plot = new uPlot(options(props, width, zoom), data, box.current!);
    plot.over.onmousemove = ({ clientX, clientY, offsetX }) =>
      setHover({ clientX, clientY, index: pointNear(plot, props, offsetX) });
    plot.over.onclick = ({ offsetX }) => {
      const to = props.targets?.get(pointNear(plot, props, offsetX));
      if (to) go(to);
    };
    plot.over.ondblclick = () => adjust({ [props.id]: undefined });
    plot.over.onmouseleave = () => setHover(null);
    return () => {
      plot.destroy();
      setHover(null);
    };
  }, [width, dark, zoom, props.x, props.series]);

  return (
    <div class={hover && props.targets?.has(hover.index) ? "chart leads" : "chart"}>
      <div ref={box} role="img" aria-label={props.label} style={{ height: `${props.height}px` }} />
      {zoom && (
        <button class="link" onClick={() => adjust({ [props.id]: undefined })}>
          Reset zoom
        </button>
      )}
      {hover && hover.index < props.x.length && (
        <Tooltip at={hover}>{props.tip(hover.index)}</Tooltip>
      )}
    </div>
  );
}
