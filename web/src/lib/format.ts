/** Numbers as people read them. What was not measured is a dash, never 0. */

type Maybe = number | null | undefined;

const DASH = "–";

function digits(value: number): string {
  const size = Math.abs(value);
  return value.toFixed(size >= 99.95 ? 0 : size >= 9.995 ? 1 : 2).replace("-", "−");
}

function scaled(value: number, base: number, units: string[]): string {
  let unit = 0;
  for (; Math.abs(value) >= 999.5 && unit < units.length - 1; unit++) value /= base;
  const text = unit === 0 && Number.isInteger(value) ? String(value) : digits(value);
  return `${text.replace("-", "−")} ${units[unit]}`.trim();
}

export function time(ms: Maybe): string {
  if (ms == null) return DASH;
  const size = Math.abs(ms);
  if (size === 0) return "0";
  if (size < 1e-5) return "<0.01 µs";
  if (size >= 999.5) return `${digits(ms / 1000)} s`;
  return size >= 0.9995 ? `${digits(ms)} ms` : `${digits(ms * 1000)} µs`;
}

export function bytes(value: Maybe): string {
  if (value == null) return DASH;
  return value === 0 ? "0" : scaled(Math.round(value), 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
}

export function flops(value: Maybe): string {
  return value == null ? DASH : scaled(value, 1000, ["", "k", "M", "G", "T", "P"]);
}

export function flopRate(value: Maybe): string {
  return value
    ? scaled(
        value,
        1000,
        ["", "k", "M", "G", "T", "P"].map((unit) => `${unit}FLOP/s`),
      )
    : DASH;
}

/** In powers of ten, as makers state a bandwidth. */
export function byteRate(value: Maybe): string {
  return value ? scaled(value, 1000, ["B/s", "kB/s", "MB/s", "GB/s", "TB/s"]) : DASH;
}

/** `[1, 2, 3, 7]` as "ranks 1 to 3, 7". */
export function rankList(ranks: number[]): string {
  const runs: number[][] = [];
  for (const rank of ranks)
    if (runs.at(-1)?.at(-1) === rank - 1) runs.at(-1)!.push(rank);
    else runs.push([rank]);
  const texts = runs.map((run) => (run.length > 2 ? `${run[0]} to ${run.at(-1)}` : run.join(", ")));
  const more = texts.length > 12 ? ", …" : "";
  return `${ranks.length > 1 ? "ranks" : "rank"} ${texts.slice(0, 12).join(", ")}${more}`;
}

export function count(value: Maybe): string {
  if (value == null) return DASH;
  return value.toLocaleString("en-US", { maximumFractionDigits: value >= 100 ? 0 : 1 });
}

export function plural(value: number, noun: string): string {
  return `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
}

export function percent(part: Maybe, whole: Maybe): string {
  if (part == null || !whole) return DASH;
  const share = (100 * part) / whole;
  if (share > 0 && share < 0.05) return "<0.1%";
  return `${share.toFixed(share >= 9.95 || share === 0 ? 0 : 1)}%`;
}

export function signed(value: Maybe, format: (value: number) => string): string {
  if (value == null) return DASH;
  return `${value > 0 ? "+" : value < 0 ? "−" : ""}${format(Math.abs(value))}`;
}
