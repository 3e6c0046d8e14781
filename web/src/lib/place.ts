/** Where the reader is, kept in the URL's fragment: `#blame?file=train.py&line=12`. */

import { position, type Position } from "./position";
import { store } from "./store";

export type Params = Record<string, string | undefined>;

export interface Place {
  view: string;
  params: Params;
}

/** What an entry of the browser's history holds beside its URL. */
interface Kept {
  position: Position;
  views: Record<string, Params>;
}

// Browsers refuse more than about 100 history calls in 10 seconds.
const CALLS = 50;
const CALLS_MS = 10_000;
const REST_MS = 250;

function parse(fragment: string): Place {
  const [, view = "", query = ""] = /^#?([^?]*)\??(.*)$/.exec(fragment) ?? [];
  return { view, params: Object.fromEntries(new URLSearchParams(query)) };
}

export function href({ view, params }: Place): string {
  const given = Object.entries(params).filter((entry): entry is [string, string] => !!entry[1]);
  const query = new URLSearchParams(given).toString().replaceAll("%2F", "/");
  return `#${view}${query && "?"}${query}`;
}

const kept = () => history.state as Kept | null;
const views = { ...kept()?.views };
const place = store(parse(location.hash));
const arrival = store({ first: true, position: kept()?.position });

export const usePlace = place.use;
/** Changes with each move to another place, but not with `adjust`. */
export const useArrival = arrival.use;

/** A view as the reader left it. */
export const lastPlace = (view: string): Place => ({ view, params: views[view] ?? {} });

let pending: number | undefined;
let calls: number[] = [];

function show(next: Place): void {
  views[next.view] = next.params;
  place.set(next);
}

function record(how: "pushState" | "replaceState"): void {
  clearTimeout(pending);
  // A notebook's iframe has no address of its own, and shares the notebook's history.
  if (location.protocol === "about:") return;
  calls.push(performance.now());
  try {
    history[how]({ position: position(), views } satisfies Kept, "", href(place.get()));
  } catch {
    // A sandbox may forbid it. The page works on without the fragment.
  }
}

function recordAtRest(): void {
  clearTimeout(pending);
  pending = setTimeout(() => record("replaceState"), REST_MS);
}

/** Go somewhere that the Back button returns from. */
export function go(next: Place): void {
  record("replaceState");
  show(next);
  arrival.set({ first: false, position: undefined });
  record("pushState");
  recordAtRest();
}

/** Change part of the current place. */
export function adjust(params: Params): void {
  const { view, params: before } = place.get();
  show({ view, params: { ...before, ...params } });
  calls = calls.filter((at) => at > performance.now() - CALLS_MS);
  if (calls.length < CALLS) record("replaceState");
  recordAtRest();
}

/** A set of numbers in one of the place's parameters, and a way to add or remove one. */
export function useToggled(param: string): [Set<number>, (number: number) => void] {
  const numbers = new Set(usePlace().params[param]?.split(".").filter(Boolean).map(Number));
  const toggle = (number: number) => {
    const others = [...numbers].filter((each) => each !== number);
    adjust({ [param]: (numbers.has(number) ? others : [...others, number]).join(".") });
  };
  return [numbers, toggle];
}

show(place.get());
addEventListener("scroll", recordAtRest, true);
addEventListener("popstate", () => {
  clearTimeout(pending);
  show(parse(location.hash));
  arrival.set({ first: false, position: kept()?.position });
});
