import { ROW } from "../lib/canvas";
import type { Timeline } from "../payload";

export const GROUP_HEIGHT = 24;
const TRACK_GAP = 8;

export interface Lane {
  y: number;
  track: number;
  /** In order of time. */
  events: number[];
}

export interface Layout {
  height: number;
  groups: { name: string; y: number; open: boolean }[];
  labels: { name: string; y: number }[];
  lanes: Lane[];
  laneOf: Map<number, Lane>;
}

/** Many ranks start closed, so that they can be compared; of many workers, the first are open. */
export function isOpenAtFirst(group: number, ranks: number): boolean {
  return ranks <= 2 && group < 5;
}

/** Gives each depth of each track a lane. A closed group keeps its path, phases and streams. */
export function layOut({ tracks, events }: Timeline, open: string[]): Layout {
  const depths = tracks.map((): number[][] => []);
  events.track.forEach((track, id) => (depths[track]![events.depth[id]!] ??= []).push(id));
  const layout: Layout = { height: 0, groups: [], labels: [], lanes: [], laneOf: new Map() };
  tracks.forEach(({ group, name, stream, path }, track) => {
    const isOpen = open.includes(group);
    const isFirst = layout.groups.at(-1)?.name !== group;
    if (!isOpen && !isFirst && !stream && !path && !tracks[track - 1]!.path) return;
    if (isFirst) {
      layout.groups.push({ name: group, y: layout.height, open: isOpen });
      layout.height += GROUP_HEIGHT + TRACK_GAP / 2;
    }
    layout.labels.push({ name, y: layout.height });
    for (const ids of depths[track]!.filter(Boolean).slice(0, isOpen ? undefined : 1)) {
      ids.sort((a, b) => events.start_ms[a]! - events.start_ms[b]!);
      const lane = { y: layout.height, track, events: ids };
      layout.lanes.push(lane);
      for (const id of ids) layout.laneOf.set(id, lane);
      layout.height += ROW;
    }
    layout.height += isOpen ? TRACK_GAP : 2;
  });
  return layout;
}

/** The lane's event at `ms`, or else the nearest one within `reach`. */
export function eventNear({ events }: Timeline, lane: Lane, ms: number, reach: number) {
  let best: number | undefined;
  for (const id of lane.events) {
    const start = events.start_ms[id]!;
    const away = Math.max(start - ms, ms - start - events.ms[id]!, 0);
    if (away <= reach) [best, reach] = [id, away];
  }
  return best;
}

/** Round times, about a hundred pixels apart. */
export function ticks(from: number, to: number, width: number) {
  const rough = ((to - from) * 110) / Math.max(width, 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((times) => times * power >= rough)!;
  const [unit, size] = gap >= 100 && to >= 2000 ? ["s", 1000] : ["ms", 1];
  const decimals = Math.max(0, -Math.floor(Math.log10(gap / size)));
  const first = Math.ceil(from / gap);
  return Array.from({ length: Math.floor(to / gap) - first + 1 }, (_, i) => {
    const ms = (first + i) * gap;
    return { ms, label: `${(ms / size).toFixed(decimals)} ${unit}` };
  });
}
