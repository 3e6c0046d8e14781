import type { Flame } from "../payload";

export interface Frame {
  id: number;
  parent: Frame | null;
  children: Frame[];
  depth: number;
  start: number;
  ms: number;
}

/** Lays children side by side under their parent: heaviest first, backward after forward. */
export function layOut(flame: Flame, costs: number[]): Frame[] {
  const frames: Frame[] = [];
  costs.forEach((ms, id) => {
    const parent = frames[flame.parent[id]!] ?? null;
    frames.push({ id, parent, children: [], depth: parent ? parent.depth + 1 : 0, start: 0, ms });
    if (ms > 0) parent?.children.push(frames[id]!);
  });
  const late = ({ id }: Frame) => Number(flame.kind[id] === "backward");
  for (const frame of frames) {
    let start = frame.start;
    for (const child of frame.children.sort((a, b) => late(a) - late(b) || b.ms - a.ms)) {
      child.start = start;
      start += child.ms;
    }
  }
  return frames;
}

/** The frames to draw: those above `zoom`, and those under it that cost at least `least`. */
export function inView(zoom: Frame, least: number): Frame[] {
  const shown = [zoom];
  for (const frame of shown)
    for (const child of frame.children) if (child.ms >= least) shown.push(child);
  for (let above = zoom.parent; above; above = above.parent) shown.push(above);
  return shown;
}

/** The cost of the matching frames under `frame`, counting nested matches once. */
export function matchedMs(frame: Frame, isMatch: (frame: Frame) => boolean): number {
  let ms = 0;
  const pending = [frame];
  for (const each of pending) {
    if (isMatch(each)) ms += each.ms;
    else for (const child of each.children) pending.push(child);
  }
  return ms;
}
