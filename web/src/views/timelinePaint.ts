import { boxPainter, outline, ROW, type Box, type Colour } from "../lib/canvas";
import type { Timeline } from "../payload";
import { ticks, type Layout } from "./timelineLayout";

export interface Scene {
  timeline: Timeline;
  layout: Layout;
  from: number;
  to: number;
  width: number;
  selected: number | undefined;
  label: (id: number) => string;
  /** Whether the search matches an event. */
  isMatch: (id: number) => boolean;
}

function boxOf({ timeline: { events }, from, to, width }: Scene, id: number, y: number): Box {
  const scale = width / (to - from);
  const x = Math.max(-1, (events.start_ms[id]! - from) * scale);
  const right = Math.min(width + 1, (events.start_ms[id]! + events.ms[id]! - from) * scale);
  return { x, y, width: right - x };
}

function paintFlows(context: CanvasRenderingContext2D, scene: Scene, colour: Colour): void {
  const { timeline, layout, selected, from, to, width } = scene;
  const point = (id: number) => {
    const lane = layout.laneOf.get(id);
    const x = ((timeline.events.start_ms[id]! - from) * width) / (to - from);
    return lane && { x, y: lane.y + ROW / 2 };
  };
  context.strokeStyle = context.fillStyle = colour("text");
  context.lineWidth = 1;
  timeline.events.cause.forEach((cause, effect) => {
    if (cause === null || (cause !== selected && effect !== selected)) return;
    const [a, b] = [point(cause), point(effect)];
    if (!a || !b) return;
    context.beginPath();
    context.moveTo(a.x, a.y);
    context.quadraticCurveTo((a.x + b.x) / 2, Math.max(a.y, b.y) + 1.5 * ROW, b.x, b.y);
    context.stroke();
    context.beginPath();
    context.arc(b.x, b.y, 3, 0, 2 * Math.PI);
    context.fill();
  });
}

export function paintTimeline(context: CanvasRenderingContext2D, scene: Scene, colour: Colour) {
  const { timeline, layout, from, to, width, selected, label, isMatch } = scene;
  const { events, kinds } = timeline;
  context.fillStyle = colour("grid");
  for (const { ms } of ticks(from, to, width))
    context.fillRect(Math.round(((ms - from) * width) / (to - from)), 0, 1, layout.height);

  const paint = boxPainter(context, colour);
  for (const lane of layout.lanes) {
    let paintedTo = -Infinity;
    for (const id of lane.events) {
      const box = boxOf(scene, id, lane.y);
      // Thousands of events can fall on one pixel; the first stands for them.
      if (box.width < 0 || box.x + box.width < paintedTo) continue;
      const match = isMatch(id);
      if (match) paintedTo = box.x + Math.max(box.width, 0.6);
      paint(box, kinds[events.kind[id]!]!, () => label(id), !match);
    }
  }
  const lane = selected === undefined ? undefined : layout.laneOf.get(selected);
  if (!lane) return;
  const box = boxOf(scene, selected!, lane.y);
  if (box.width >= 0) outline(context, box, colour);
  paintFlows(context, scene, colour);
}
