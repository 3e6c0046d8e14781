/** What is scrolled to and focused, which is too fleeting for the URL. */

export interface Position {
  scroll: number[];
  /** An index into `stops`, or -1. */
  focus: number;
}

const all = (selector: string) => [...document.querySelectorAll<HTMLElement>(selector)];
const scrollers = () => all("main, main [data-scrolls]");
const stops = () => all("main :is(a, button, input, summary, [tabindex])");

export function position(): Position {
  return {
    scroll: scrollers().map(({ scrollTop }) => scrollTop),
    focus: stops().indexOf(document.activeElement as HTMLElement),
  };
}

/** Where the keys belong in the view that is open. */
export function focusView(): void {
  (all("main [data-focus]")[0] ?? all("main")[0])?.focus({ preventScroll: true });
}

export function restore({ scroll, focus }: Position): void {
  stops()[focus]?.focus({ preventScroll: true });
  // By then, the parts that measure themselves have their sizes.
  requestAnimationFrame(() =>
    scrollers().forEach((box, index) => (box.scrollTop = scroll[index] ?? 0)),
  );
}

/** When what has the focus goes away, what takes its place gets it. */
export function keepFocus(page: HTMLElement): void {
  let held: { element: HTMLElement; index: number } | null = null;
  page.addEventListener("focusin", ({ target }) => {
    held = { element: target as HTMLElement, index: position().focus };
  });
  new MutationObserver(() => {
    if (!held || held.element.isConnected || !document.hasFocus()) return;
    const heir = stops()[held.index];
    held = null;
    if (document.activeElement !== document.body) return;
    if (heir) heir.focus();
    else focusView();
  }).observe(page, { childList: true, subtree: true });
}
