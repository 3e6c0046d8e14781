import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { Legend } from "../components/Bars";
import { Button, Search, Switch } from "../components/Controls";
import { Empty } from "../components/Layout";
import { Hovered, Selection } from "../components/Selection";
import type { Pointer } from "../components/Tooltip";
import { blank, ROW } from "../lib/canvas";
import { count, plural, rankList, time } from "../lib/format";
import { useKeys } from "../lib/keys";
import { clamp, matches } from "../lib/math";
import { adjust, usePlace, useToggled, type Params } from "../lib/place";
import { useWidth } from "../lib/size";
import { palette, useDark } from "../lib/theme";
import type { Timeline } from "../payload";
import { lineAt, useReport } from "../report";
import { eventNear, isOpenAtFirst, layOut, ticks } from "./timelineLayout";
import { paintTimeline } from "./timelinePaint";

const NARROWEST_MS = 0.002;
const REACH_PIXELS = 3;
const KINDS = {
  user: "line",
  region: "region",
  forward: "forward",
  backward: "backward",
  optimizer: "optimizer",
  device: "kernel or launch",
  comm: "communication",
  copy: "copy",
  critical: "critical path",
};

/** The stretch of time in view, kept in the place, and the ways to move it. */
function viewport(params: Params, whole: number) {
  const fit = (from: number, span: number) => {
    span = clamp(span, NARROWEST_MS, Math.max(whole, NARROWEST_MS));
    return { from: clamp(from, 0, whole - span), span };
  };
  const { from, span } = fit(Number(params.from) || 0, Number(params.span) || whole);
  const show = (start: number, length: number) => {
    const next = fit(start, length);
    const text = (ms: number) => (next.span < whole ? `${Number(ms.toFixed(6))}` : undefined);
    adjust({ from: text(next.from), span: text(next.span) });
  };
  const zoom = (factor: number, about = 0.5) =>
    show(from + span * about * (1 - factor), span * factor);
  return { from, span, show, zoom, pan: (share: number) => show(from + share * span, span) };
}

/** What the step is, and what it leaves out. */
function caption(timeline: Timeline, missing: number[]): string {
  const { step, ranks_left_out, workers_left_out, left_out, left_out_below_ms } = timeline;
  return [
    step === null ? "The whole trace" : `Step ${step}, typical of those recorded`,
    missing.length && `not in the recording: ${rankList(missing)}`,
    ranks_left_out.length && `not shown: ${rankList(ranks_left_out)}; choose one with --rank`,
    workers_left_out && `${plural(workers_left_out, "more worker")} not shown`,
    left_out &&
      `${count(left_out)} events up to ${time(left_out_below_ms)} are left out; "export --format perfetto" has all`,
  ]
    .filter(Boolean)
    .join(" · ");
}

/** An event's true duration, also where the step's edge cuts it. */
function Extent({ timeline, id }: { timeline: Timeline; id: number }) {
  const { events } = timeline;
  const whole = timeline.cut.find(({ event }) => event === id);
  return (
    <span>
      <b>{time(whole?.ms ?? events.ms[id])}</b>, from {time(whole?.start_ms ?? events.start_ms[id])}
      {whole && `; ${time(events.ms[id])} of it is in this step`}
    </span>
  );
}

/** Says what is behind an event, where that is no event to select. */
function FarCause({ timeline, id }: { timeline: Timeline; id: number }) {
  const cause = timeline.far_causes.find(({ event }) => event === id);
  const onDevice = timeline.tracks[timeline.events.track[id]!]!.stream;
  if (!cause) return onDevice ? <span class="note">its launch was not recorded</span> : null;
  const when = cause.step === null ? "outside the steps" : `in step ${cause.step}`;
  return (
    <span>
      caused by {cause.name}
      {cause.step !== timeline.step && `, ${when}`}
    </span>
  );
}

function Tracks({ timeline }: { timeline: Timeline }) {
  const report = useReport();
  const { events, names } = timeline;
  const { params } = usePlace();
  const { from, span, show, zoom, pan } = viewport(params, timeline.ms);
  const selected = Number(params.select) in events.ms ? Number(params.select) : undefined;
  const groups = useMemo(() => [...new Set(timeline.tracks.map(({ group }) => group))], []);
  const [toggled, toggle] = useToggled("toggled");
  const open = groups.filter((_, i) => toggled.has(i) !== isOpenAtFirst(i, report.ranks.length));
  const layout = useMemo(() => layOut(timeline, open), [params.toggled]);
  const [hover, setHover] = useState<(Pointer & { id: number }) | null>(null);

  const ruler = useRef<HTMLDivElement>(null);
  const scroller = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const drag = useRef<{ x: number; from: number; moved: boolean } | null>(null);
  const width = useWidth(ruler);
  const dark = useDark();

  const nameOf = (id: number) => names[events.name[id]!]!;
  const groupOf = (id: number) => timeline.tracks[events.track[id]!]!.group;
  const label = (id: number) => {
    const isLine = timeline.kinds[events.kind[id]!] === "user";
    const source = isLine && lineAt(report, events.line[id])?.source;
    return source ? `${source}  ·  ${nameOf(id)}` : nameOf(id);
  };

  const onPath = !!params.critical && timeline.critical.length > 0;
  const found = useMemo(() => {
    const ids = onPath ? timeline.critical : [...events.ms.keys()];
    const hits = ids.filter((id) => !params.q || matches(params.q, label(id)));
    return hits.sort((a, b) => events.start_ms[a]! - events.start_ms[b]!);
  }, [params.q, onPath]);
  const lit = useMemo(() => new Set(found), [found]);

  useLayoutEffect(() => {
    const [box, y] = [scroller.current!, layout.laneOf.get(selected ?? -1)?.y];
    if (y !== undefined) box.scrollTop = clamp(box.scrollTop, y + 4 * ROW - box.clientHeight, y);
  }, [selected, width]);

  useLayoutEffect(() => {
    const colour = palette();
    const isMatch = (id: number) => lit.has(id);
    const scene = { timeline, layout, from, to: from + span, width, selected, label, isMatch };
    paintTimeline(blank(canvas.current!, width, layout.height, colour), scene, colour);
  }, [layout, from, span, width, selected, lit, dark]);

  const under = ({ offsetX, offsetY }: MouseEvent) => {
    const lane = layout.lanes.find(({ y }) => offsetY >= y && offsetY < y + ROW);
    const perPixel = span / width;
    return lane && eventNear(timeline, lane, from + offsetX * perPixel, REACH_PIXELS * perPixel);
  };
  const select = (id: number | undefined) => adjust({ select: id?.toString() });
  const zoomTo = (id: number | undefined) =>
    id !== undefined && show(events.start_ms[id]! - events.ms[id]! / 4, events.ms[id]! * 1.5);
  const reveal = (id: number | undefined) => {
    if (id === undefined) return;
    select(id);
    const start = events.start_ms[id]!;
    if (start > from + span || start + events.ms[id]! < from) show(start - span / 2, span);
    if (!layout.laneOf.has(id)) toggle(groups.indexOf(groupOf(id)));
  };
  const showMatch = (id: number) => {
    reveal(id);
    const ms = events.ms[id]!;
    if ((ms / span) * width < REACH_PIXELS) show(events.start_ms[id]! - 10 * ms, 21 * ms);
  };
  const move = (along: number, across: number) => () => {
    const lane = layout.laneOf.get(selected ?? -1);
    if (!lane) return reveal(layout.lanes[0]?.events[0]);
    if (along) return reveal(lane.events[lane.events.indexOf(selected!) + along]);
    const next = layout.lanes[layout.lanes.indexOf(lane) + across];
    const middle = events.start_ms[selected!]! + events.ms[selected!]! / 2;
    reveal(next && eventNear(timeline, next, middle, Infinity));
  };
  const reset = () => show(0, timeline.ms);
  useKeys({
    w: () => zoom(0.7),
    s: () => zoom(1 / 0.7),
    a: () => pan(-0.2),
    d: () => pan(0.2),
    ArrowLeft: move(-1, 0),
    ArrowRight: move(1, 0),
    ArrowUp: move(0, -1),
    ArrowDown: move(0, 1),
    Enter: () => zoomTo(selected),
    Escape: reset,
  });

  const onWheel = (event: WheelEvent) => {
    const { ctrlKey, metaKey, deltaX, deltaY, offsetX } = event;
    if (ctrlKey || metaKey) zoom(Math.exp(clamp(deltaY, -40, 40) / 100), offsetX / width);
    else if (Math.abs(deltaX) > Math.abs(deltaY)) pan(deltaX / width);
    else return;
    event.preventDefault();
  };
  const onMove = (event: MouseEvent) => {
    const { clientX, clientY, buttons } = event;
    const held = buttons ? drag.current : null;
    if (held && (held.moved ||= Math.abs(clientX - held.x) > REACH_PIXELS))
      show(held.from - ((clientX - held.x) * span) / width, span);
    const id = held?.moved ? undefined : under(event);
    setHover(id === undefined ? null : { id, clientX, clientY });
  };

  const legend = Object.entries(KINDS)
    .filter(([kind]) => timeline.kinds.includes(kind))
    .map(([kind, label]) => ({ label, tone: `fill-${kind}` }));
  const cause = events.cause[selected ?? -1];
  return (
    <div class="graph">
      <div class="toolbar">
        <button aria-label="Zoom in" onClick={() => zoom(0.5)}>
          +
        </button>
        <button aria-label="Zoom out" onClick={() => zoom(2)}>
          −
        </button>
        <Button disabled={span >= timeline.ms} onClick={reset}>
          Reset zoom
        </Button>
        {timeline.critical.length > 0 && <Switch param="critical">Critical path only</Switch>}
        <Search label="Search events" matches={found} current={selected} onShow={showMatch} />
        <span class="quiet">{caption(timeline, report.missing_ranks)}</span>
        <span class="note">
          <Legend parts={legend} />
        </span>
      </div>
      <div class="canvas timeline" ref={scroller} data-scrolls>
        <div class="ruler" aria-hidden="true">
          <div ref={ruler}>
            {ticks(from, from + span, width).map(({ ms, label }) => (
              <span style={{ left: `${((ms - from) * 100) / span}%` }}>{label}</span>
            ))}
          </div>
        </div>
        <div class="tracks">
          <canvas
            ref={canvas}
            tabIndex={0}
            data-focus
            role="application"
            aria-label="Timeline. Arrow keys select an event, and Enter zooms to it."
            onMouseDown={({ clientX }) => (drag.current = { x: clientX, from, moved: false })}
            onMouseMove={onMove}
            onMouseLeave={() => setHover(null)}
            onClick={(event) => drag.current?.moved || select(under(event))}
            onDblClick={(event) => zoomTo(under(event))}
            onWheel={onWheel}
          />
          {layout.groups.map(({ name, y, open }) => (
            <button
              class="group"
              style={{ top: `${y}px` }}
              aria-expanded={open}
              onClick={() => toggle(groups.indexOf(name))}
            >
              {name}
            </button>
          ))}
          {layout.labels.map(({ name, y }) => (
            <span class="label clip" style={{ top: `${y}px` }} title={name}>
              {name}
            </span>
          ))}
        </div>
      </div>
      {hover && (
        <Hovered at={hover} name={nameOf(hover.id)} line={lineAt(report, events.line[hover.id])}>
          <Extent timeline={timeline} id={hover.id} />
        </Hovered>
      )}
      <Selection
        name={selected === undefined ? undefined : nameOf(selected)}
        line={lineAt(report, events.line[selected ?? -1])}
        hint="Click an event for its line and its cause. Drag to pan; Ctrl and the wheel, or w and s, zoom."
      >
        {selected !== undefined && <Extent timeline={timeline} id={selected} />}
        {selected !== undefined && groups.length > 1 && (
          <span class="note">{groupOf(selected)}</span>
        )}
        {selected !== undefined && cause == null && <FarCause timeline={timeline} id={selected} />}
        {cause != null && (
          <button class="link clip" onClick={() => reveal(cause)}>
            caused by {nameOf(cause)}
          </button>
        )}
      </Selection>
    </div>
  );
}

export function TimelineView() {
  const { timeline } = useReport();
  if (timeline) return <Tracks timeline={timeline} />;
  return (
    <Empty title="No step to show">
      The timeline needs a recorded step, in a file that can be read twice (not a pipe). Run for
      more steps, or record all of them with <code>--all-steps</code>.
    </Empty>
  );
}
