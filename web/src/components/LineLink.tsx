import type { Line } from "../payload";
import { labelOf, placeOf, useReport } from "../report";
import { Code } from "./Code";
import { Link } from "./Link";

export function LineLink({ line }: { line: Line | null }) {
  const report = useReport();
  if (!line) return null;
  const title = `${report.files[line.file]!.path}:${line.line} in ${line.function}`;
  return (
    <Link class="where" to={placeOf(report, line)!} title={title}>
      {labelOf(report, line)}
    </Link>
  );
}

/** A line's text, or its function where the source wasn't kept. */
export function LineText({ line }: { line: Line }) {
  return (
    <>
      {line.beside && <span class="badge">{line.beside}</span>}
      {line.source ? (
        <Code text={line.source} />
      ) : (
        <code title={line.function}>{line.function}</code>
      )}
    </>
  );
}
