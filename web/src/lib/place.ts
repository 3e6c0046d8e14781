/** Where the reader is, kept in the URL's fragment: `#blame?file=train.py&line=12`. */

import { store } from "./store";

export type Params = Record<string, string | undefined>;

export interface Place {
  view: string;
  params: Params;
}

function parse(fragment: string): Place {
  const [, view = "", query = ""] = /^#?([^?]*)\??(.*)$/.exec(fragment) ?? [];
  return { view, params: Object.fromEntries(new URLSearchParams(query)) };
}

export function href({ view, params }: Place): string {
  const given = Object.entries(params).filter((entry): entry is [string, string] => !!entry[1]);
  const query = new URLSearchParams(given).toString().replaceAll("%2F", "/");
  return `#${view}${query && "?"}${query}`;
}

const place = store(parse(location.hash));
addEventListener("hashchange", () => place.set(parse(location.hash)));

export const usePlace = place.use;

let pending: number | undefined;

function record(how: "pushState" | "replaceState"): void {
  clearTimeout(pending);
  pending = undefined;
  // A notebook's iframe has no address of its own, and shares the notebook's history.
  if (location.protocol === "about:") return;
  try {
    history[how](null, "", href(place.get()));
  } catch {
    // A sandbox may forbid it. The page works on without the fragment.
  }
}

/** Go somewhere that the Back button returns from. */
export function go(next: Place): void {
  if (pending !== undefined) record("replaceState");
  place.set(next);
  record("pushState");
}

/** Change part of the current place. Browsers limit the rate of history calls, so it waits. */
export function adjust(params: Params): void {
  const { view, params: before } = place.get();
  place.set({ view, params: { ...before, ...params } });
  clearTimeout(pending);
  pending = setTimeout(() => record("replaceState"), 120);
}
