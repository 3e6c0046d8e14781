import { render } from "preact";
import { Shell, type View } from "./components/Shell";
import { keepFocus } from "./lib/position";
import type { Payload } from "./payload";
import { ReportContext } from "./report";
import { Blame } from "./views/Blame";
import { CriticalPath } from "./views/CriticalPath";
import { DeviceView } from "./views/Device";
import { DiffView } from "./views/Diff";
import { FlameGraph } from "./views/Flame";
import { Memory } from "./views/Memory";
import { Modules } from "./views/Modules";
import { Operators } from "./views/Operators";
import { Overview } from "./views/Overview";
import { Ranks } from "./views/Ranks";
import { RooflineView } from "./views/Roofline";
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
  { id: "critical", title: "Critical path", Body: CriticalPath },
  { id: "roofline", title: "Roofline", Body: RooflineView },
];
const DEVICE_VIEW: View = { id: "gpu", title: "GPU", Body: DeviceView };

function Page({ payload }: { payload: Payload }) {
  const heading = { title: payload.title, facts: payload.facts };
  if (payload.kind === "diff") {
    const view = { id: "diff", title: "Diff", Body: () => <DiffView diff={payload} /> };
    return <Shell {...heading} views={[view]} />;
  }
  return (
    <ReportContext.Provider value={payload}>
      <Shell {...heading} views={payload.device ? [...REPORT_VIEWS, DEVICE_VIEW] : REPORT_VIEWS} />
    </ReportContext.Provider>
  );
}

const payload: Payload = JSON.parse(document.getElementById("payload")!.textContent!);
const page = document.getElementById("page")!;
keepFocus(page);
render(<Page payload={payload} />, page);
