import { render } from "preact";
import { Shell, type View } from "./components/Shell";
import type { Payload } from "./payload";
import { ReportContext } from "./report";
import { Blame } from "./views/Blame";
import { DiffView } from "./views/Diff";
import { FlameGraph } from "./views/Flame";
import { Memory } from "./views/Memory";
import { Modules } from "./views/Modules";
import { Operators } from "./views/Operators";
import { Overview } from "./views/Overview";
import { Ranks } from "./views/Ranks";
import { TimelineView } from "./views/Timeline";
import { WholeRun } from "./views/WholeRun";

const REPORT_VIEWS: View[] = [
  { id: "overview", title: "Overview", Body: Overview },
  { id: "run", title: "Whole run", Body: WholeRun },
  { id: "blame", title: "Blame", Body: Blame, fills: true },
  { id: "modules", title: "Modules", Body: Modules },
  { id: "operators", title: "Operators", Body: Operators },
  { id: "flame", title: "Flame graph", Body: FlameGraph, fills: true },
  { id: "timeline", title: "Timeline", Body: TimelineView, fills: true },
  { id: "memory", title: "Memory", Body: Memory },
  { id: "ranks", title: "Ranks", Body: Ranks },
];

function Page({ payload }: { payload: Payload }) {
  const heading = { title: payload.title, facts: payload.facts };
  if (payload.kind === "diff") {
    const view = { id: "diff", title: "Diff", Body: () => <DiffView diff={payload} /> };
    return <Shell {...heading} views={[view]} />;
  }
  return (
    <ReportContext.Provider value={payload}>
      <Shell {...heading} views={REPORT_VIEWS} />
    </ReportContext.Provider>
  );
}

const payload: Payload = JSON.parse(document.getElementById("payload")!.textContent!);
render(<Page payload={payload} />, document.getElementById("page")!);
