import { percent } from "../lib/format";
import { sum } from "../lib/math";

/** The name of a colour in styles/theme.css. */
export type Tone = string;

export interface Part {
  label: string;
  tone: Tone;
  value: number | null;
}

type Format = (value: number | null) => string;

const toned = (tone: Tone) => ({ "--tone": `var(--${tone})` });
const width = (value: number | null, max: number) => `${(100 * (value ?? 0)) / (max || 1)}%`;

/** A figure over a bar that grows and darkens with it. */
export function Heat(props: { value: number | null; max: number; tone: Tone; format: Format }) {
  const { value, max, tone, format } = props;
  const heat = Math.min(1, (value ?? 0) / (max || 1));
  return (
    <span class={heat < 0.01 ? "heat cold" : "heat"} style={{ ...toned(tone), "--heat": heat }}>
      {value === 0 ? "" : format(value)}
    </span>
  );
}

/** Parts end to end; `max` is the value that fills the width. */
export function Stack({ parts, max, format }: { parts: Part[]; max: number; format: Format }) {
  const shown = parts.filter((part) => part.value);
  const label = (part: Part) => `${part.label} ${format(part.value)}`;
  return (
    <span class="stack" role="img" aria-label={shown.map(label).join(", ")}>
      {shown.map((part) => (
        <i title={label(part)} style={{ ...toned(part.tone), width: width(part.value, max) }} />
      ))}
    </span>
  );
}

export function Swatch({ tone, children }: { tone: Tone; children: string }) {
  return (
    <span class="swatch" style={toned(tone)}>
      {children}
    </span>
  );
}

export function Legend({ parts }: { parts: { label: string; tone: Tone }[] }) {
  return (
    <span class="legend">
      {parts.map(({ label, tone }) => (
        <Swatch tone={tone}>{label}</Swatch>
      ))}
    </span>
  );
}

/** A whole and its parts, with their figures. */
export function Split({ parts, format }: { parts: Part[]; format: Format }) {
  const whole = sum(parts, (part) => part.value);
  return (
    <div class="split">
      <Stack parts={parts} max={whole} format={format} />
      <dl>
        {parts.map(({ label, tone, value }) => (
          <div>
            <dt>
              <Swatch tone={tone}>{label}</Swatch>
            </dt>
            <dd>
              {format(value)} {!!value && <small>{percent(value, whole)}</small>}
            </dd>
          </div>
        ))}
      </dl>
    </div>
  );
}
