import type { FunctionComponent } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { useKeys } from "../lib/keys";
import { go, lastPlace, useArrival, usePlace } from "../lib/place";
import { focusView, restore } from "../lib/position";
import { toggleTheme } from "../lib/theme";
import { Link } from "./Link";

export interface View {
  id: string;
  title: string;
  Body: FunctionComponent;
  /** Takes the whole window and scrolls by itself. */
  fills?: boolean;
}

const KEYS = [
  ["1 … 9", "Open a view"],
  ["[  ]", "The previous and next view"],
  ["/", "Search"],
  ["n  p", "The next and previous match; Enter and Shift+Enter while typing"],
  ["↑ ↓", "In a table: move between rows; Enter opens one"],
  ["j  k", "Blame: next and previous line with a cost"],
  ["n  p", "Blame, with no search: next and previous line by cost, in any file"],
  ["← ↑ ↓ →", "Flame graph, timeline: move the selection"],
  ["Enter", "Flame graph, timeline: zoom to the selection"],
  ["w  s  a  d", "Timeline: zoom and pan"],
  ["Esc", "Zoom out"],
  ["t", "Light or dark"],
  ["?", "This list"],
];

function Logo() {
  return (
    <svg viewBox="0 0 16 16" width="18" height="18" aria-hidden="true">
      <rect y="1" width="10" height="4" rx="1" fill="var(--forward)" />
      <rect y="6" width="16" height="4" rx="1" fill="var(--backward)" />
      <rect y="11" width="6" height="4" rx="1" fill="var(--python)" />
    </svg>
  );
}

export function Shell({ title, facts, views }: { title: string; facts: string[]; views: View[] }) {
  const place = usePlace();
  const help = useRef<HTMLDialogElement>(null);
  const view = views.find(({ id }) => id === place.view) ?? views[0]!;
  const at = ({ id }: View) => lastPlace(id);
  const turn = (by: number) => () => go(at(views.at((views.indexOf(view) + by) % views.length)!));
  const arrival = useArrival();
  useLayoutEffect(() => {
    // Not on loading, which in a notebook would take the focus from its cell.
    if (!arrival.first) focusView();
    if (arrival.position) restore(arrival.position);
  }, [arrival]);
  const showHelp = () => help.current?.showModal();
  useKeys({
    ...Object.fromEntries(views.map((each, index) => [index + 1, () => go(at(each))])),
    "[": turn(-1),
    "]": turn(1),
    t: toggleTheme,
    "?": showHelp,
  });
  return (
    <>
      <header class="top">
        <div class="heading">
          <span class="brand">
            <Logo /> torchblame
          </span>
          <span class="title" title={title}>
            {title}
          </span>
          <span class="facts" title={facts.join("\n")}>
            {facts.join(" · ")}
          </span>
          <button class="icon" aria-label="Switch between light and dark" onClick={toggleTheme}>
            <svg viewBox="0 0 16 16" width="14" height="14" aria-hidden="true">
              <circle cx="8" cy="8" r="7" fill="none" stroke="currentColor" stroke-width="1.5" />
              <path d="M8 1a7 7 0 0 1 0 14z" fill="currentColor" />
            </svg>
          </button>
          {views.length > 1 && (
            <button class="icon" aria-label="Keyboard shortcuts" onClick={showHelp}>
              ?
            </button>
          )}
        </div>
        {views.length > 1 && (
          <nav aria-label="Views">
            {views.map((each) => (
              <Link to={at(each)} current={each === view}>
                {each.title}
              </Link>
            ))}
          </nav>
        )}
      </header>
      <main
        key={view.id}
        class={view.fills ? "fills" : "scrolls"}
        aria-label={view.title}
        tabIndex={-1}
      >
        <view.Body />
      </main>
      <dialog ref={help} aria-label="Keyboard shortcuts" onClick={() => help.current?.close()}>
        <h2>Keyboard shortcuts</h2>
        <dl>
          {KEYS.map(([keys, action]) => (
            <div>
              <dt>
                <kbd>{keys}</kbd>
              </dt>
              <dd>{action}</dd>
            </div>
          ))}
        </dl>
      </dialog>
    </>
  );
}
