import { useRef, useState } from "preact/hooks";
import { Hovered } from "../components/Selection";
import type { Pointer } from "../components/Tooltip";
import { flopRate, percent, time } from "../lib/format";
import { largest } from "../lib/math";
import { go, type Place } from "../lib/place";
import { useWidth } from "../lib/size";
import type { Rate, Roofline } from "../payload";
import { lineAt, useReport } from "../report";

const HEIGHT = 360;
const MARGIN = { top: 16, right: 16, bottom: 38, left: 84 };
const RADIUS = { least: 3, most: 18 };

export const LIMIT_TONES = { compute: "forward", memory: "memory" };

/** A logarithmic axis of whole decades that holds the values. */
function axis(values: number[], from: number, to: number) {
  const powers = values.map(Math.log10);
  const [low, high] = [Math.floor(Math.min(...powers) - 0.1), Math.ceil(Math.max(...powers) + 0.1)];
  const every = Math.ceil(((high - low) * 36) / Math.max(Math.abs(to - from), 1));
  const decades = Array.from({ length: high - low + 1 }, (_, i) => 10 ** (low + i));
  return {
    least: 10 ** low,
    most: 10 ** high,
    ticks: decades.filter((_, i) => i % every === 0),
    at: (value: number) => from + ((Math.log10(value) - low) / (high - low)) * (to - from),
  };
}

interface Props {
  peak: Roofline["peak"];
  /** Each has an intensity and a rate, and the costliest is first. */
  rates: Rate[];
  target: (rate: Rate) => Place | null;
}

/** Speed against FLOPs for each byte, under the hardware's limits. A dot's area is its time. */
export function RooflinePlot({ peak, rates, target }: Props) {
  const report = useReport();
  const box = useRef<HTMLDivElement>(null);
  const width = useWidth(box);
  const [hover, setHover] = useState<(Pointer & { rate: Rate }) | null>(null);
  const [roofs, bandwidth] = [peak?.roofs ?? [], peak?.bytes_per_s];
  const tops = roofs.map((roof) => roof.flops_per_s);
  const ridges = bandwidth ? tops.map((top) => top / bandwidth) : [];
  const [right, bottom] = [width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const x = axis([...rates.map((rate) => rate.intensity!), ...ridges], MARGIN.left, right);
  const y = axis([...rates.map((rate) => rate.flops_per_s!), ...tops], bottom, MARGIN.top);
  const longest = largest(rates, ({ ms }) => ms) || 1;

  const outline = (top: number) => {
    const reach = (intensity: number) => Math.min(top, intensity * (bandwidth ?? Infinity));
    const corners = bandwidth
      ? [Math.max(x.least, y.least / bandwidth), Math.min(x.most, top / bandwidth), x.most]
      : [x.least, x.most];
    return corners.map((intensity) => `${x.at(intensity)},${y.at(reach(intensity))}`).join(" ");
  };
  return (
    <div ref={box} style={{ height: `${HEIGHT}px` }}>
      {width > 0 && (
        <svg class="roofline" width={width} height={HEIGHT} role="img" aria-label="Roofline plot">
          {x.ticks.map((tick) => (
            <>
              <line x1={x.at(tick)} x2={x.at(tick)} y1={MARGIN.top} y2={bottom} />
              <text x={x.at(tick)} y={bottom + 15} text-anchor="middle">
                {+tick.toPrecision(1)}
              </text>
            </>
          ))}
          {y.ticks.map((tick) => (
            <>
              <line x1={MARGIN.left} x2={right} y1={y.at(tick)} y2={y.at(tick)} />
              <text x={MARGIN.left - 6} y={y.at(tick) + 4} text-anchor="end">
                {flopRate(tick).replace(/\.0+/, "")}
              </text>
            </>
          ))}
          <text x={(MARGIN.left + right) / 2} y={HEIGHT - 4} text-anchor="middle">
            FLOPs for each byte moved
          </text>
          {!roofs.length && bandwidth && <polyline class="main" points={outline(y.most)} />}
          {roofs.map(({ dtype, flops_per_s, main }) => (
            <>
              <polyline class={main ? "main" : ""} points={outline(flops_per_s)} />
              <text x={right} y={y.at(flops_per_s) - 4} text-anchor="end">
                {dtype}
              </text>
            </>
          ))}
          {rates.map((rate) => (
            <circle
              class={target(rate) ? "leads" : ""}
              style={{
                "--tone": `var(--${rate.limited_by ? LIMIT_TONES[rate.limited_by] : "other"})`,
              }}
              cx={x.at(rate.intensity!)}
              cy={y.at(rate.flops_per_s!)}
              r={Math.max(RADIUS.least, RADIUS.most * Math.sqrt((rate.ms ?? 0) / longest))}
              onMouseMove={({ clientX, clientY }) => setHover({ clientX, clientY, rate })}
              onMouseLeave={() => setHover(null)}
              onClick={() => target(rate) && go(target(rate)!)}
            />
          ))}
        </svg>
      )}
      {hover && (
        <Hovered at={hover} name={hover.rate.name} line={lineAt(report, hover.rate.line)}>
          <b>{time(hover.rate.ms)}</b> at {flopRate(hover.rate.flops_per_s)}
          {hover.rate.share_of_peak !== null &&
            `, ${percent(hover.rate.share_of_peak, 1)} of its roof`}
        </Hovered>
      )}
    </div>
  );
}
