import { createContext } from "preact";
import { useContext } from "preact/hooks";
import type { Place } from "./lib/place";
import type { DeviceMemory, Line, LineId, Measure, Report } from "./payload";

export const ReportContext = createContext<Report>(null!);
export const useReport = () => useContext(ReportContext);

export function lineAt(report: Report, id: LineId | undefined): Line | null {
  return id == null ? null : (report.lines[id] ?? null);
}

export function placeOf(report: Report, line: Line | null): Place | null {
  if (!line) return null;
  return { view: "blame", params: { file: report.files[line.file]!.path, line: `${line.line}` } };
}

export function labelOf(report: Report, line: Line): string {
  return `${report.files[line.file]!.name}:${line.line}`;
}

export function perStep(report: Report): string {
  return report.per === "step" ? "per step" : "over the whole trace";
}

/** What a line is ranked by: its time on the GPU where that limits the step, else on the host. */
export function costOf(report: Report, line: Line): Measure {
  return report.device_bound ? line.device_ms : line.total_ms || (line.beside_ms ?? line.total_ms);
}

/** Which peak a device's `peak_bytes` is. */
export function peakScope(report: Report, { whole_run }: DeviceMemory): string {
  return report.imported ? "the trace" : whole_run ? "the whole run" : "the recorded steps";
}

/** Which peak the `peak_bytes` of lines and modules are of. */
export function atPeak(report: Report): string {
  const seen = report.memory.every(({ whole_run, peak_seen }) => whole_run && peak_seen);
  return report.imported ? "At trace's peak" : seen ? "At run's peak" : "At recorded peak";
}

/** Whether the critical path says more than the loop's own time does. */
export function pathBranches({ critical }: Report): boolean {
  return !!critical && critical.lanes.length + critical.ranks.length > 2;
}

/** Marks a line's time where part of it is an estimate. */
export function about(line: Line): string {
  return line.estimated_ms ? "~" : "";
}
