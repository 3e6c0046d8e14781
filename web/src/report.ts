import { createContext } from "preact";
import { useContext } from "preact/hooks";
import type { Place } from "./lib/place";
import type { Line, LineId, Report } from "./payload";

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

/** Marks a line's time where part of it is an estimate. */
export function about(line: Line): string {
  return line.estimated_ms ? "~" : "";
}
