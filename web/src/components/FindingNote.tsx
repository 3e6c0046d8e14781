import { bytes, percent, time } from "../lib/format";
import type { Finding } from "../payload";
import { lineAt, perStep, useReport } from "../report";
import { Prose } from "./Layout";
import { LineLink } from "./LineLink";

export function FindingNote({ finding, linked }: { finding: Finding; linked?: boolean }) {
  const report = useReport();
  const { id, evidence, fix, saving_ms, saving_bytes, run_share } = finding;
  const ofBytes = id.endsWith("leak") ? perStep(report) : "of the peak";
  return (
    <article class="finding">
      <header>
        <span class="badge">{id}</span>
        {linked && <LineLink line={lineAt(report, finding.line)} />}
        {!!(saving_ms || saving_bytes) && (
          <span class="saving">
            saves about{" "}
            {!!saving_ms && (
              <>
                <b>{time(saving_ms)}</b> {perStep(report)}
                {!!run_share && `, ${percent(run_share, 1)} of the run`}
                {!!saving_bytes && ", and "}
              </>
            )}
            {!!saving_bytes && (
              <>
                <b>{bytes(saving_bytes)}</b> {ofBytes}
              </>
            )}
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
