import type { Flame } from "../payload";

export interface Frame {
  id: number;
  name: string;
  parent: Frame | null;
  children: Frame[];
  depth: number;
  start: number;
  ms: number;
}

/** `h.3 (Block)` as `h.* (Block)`, and a trace's `Block_3 (Block)` as `Block_* (Block)`. */
const unnumbered = (name: string) => name.replace(/(^|[._])\d+(?=[. ]|$)/g, "$1*");

/**
 * Lays children side by side under their parent: heaviest first, backward after forward.
 * With `fold`, numbered layers of one class share a frame, which each of their ids leads to.
 */
export function layOut(flame: Flame, costs: number[], fold: boolean): Frame[] {
  const known = new Map<string, Frame>();
  const frames: Frame[] = [];
  costs.forEach((ms, id) => {
    const [name, kind] = [flame.name[id]!, flame.kind[id]];
    const parent = frames[flame.parent[id]!] ?? null;
    const shared = fold && kind === "module" ? unnumbered(name) : name;
    const key = `${parent?.id} ${kind} ${flame.line[id]} ${shared}`;
    const depth = parent ? parent.depth + 1 : 0;
    const frame = known.get(key) ?? { id, name, parent, children: [], depth, start: 0, ms: 0 };
    if (ms > 0 && frame.ms === 0) parent?.children.push(frame);
    if (frame.name !== name) frame.name = shared;
    frame.ms += ms;
    known.set(key, frame);
    frames.push(frame);
  });
  const late = ({ id }: Frame) => Number(flame.kind[id] === "backward");
  for (const frame of known.values()) {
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
