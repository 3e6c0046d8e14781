import { bytes, percent, time } from "../lib/format";
import type { Finding } from "../payload";
import { lineAt, perStep, useReport } from "../report";
import { Prose } from "./Layout";
import { LineLink } from "./LineLink";

export function FindingNote({ finding, linked }: { finding: Finding; linked?: boolean }) {
  const report = useReport();
  const { id, evidence, fix, saving_ms, saving_bytes, run_share } = finding;
  const savings = [saving_ms && time(saving_ms), saving_bytes && bytes(saving_bytes)];
  const saving = savings.filter(Boolean).join(" and ");
  return (
    <article class="finding">
      <header>
        <span class="badge">{id}</span>
        {linked && <LineLink line={lineAt(report, finding.line)} />}
        {saving && (
          <span class="saving">
            saves about <b>{saving}</b> {perStep(report)}
            {!!run_share && `, ${percent(run_share, 1)} of the run`}
          </span>
        )}
      </header>
      <p>
        <Prose text={evidence} />
      </p>
      <p>
        <b>Fix:</b> <Prose text={fix} />
      </p>
    </article>
  );
}
