import { useLayoutEffect } from "preact/hooks";

type Actions = Record<string, (() => void) | undefined>;

/** Runs the action of a plain key press, unless the reader is typing. */
function press(event: KeyboardEvent, actions: Actions): void {
  const action = actions[event.key];
  // Enter belongs to the link or button that has the focus.
  const owners = event.key === "Enter" ? "input, a, button, summary, dialog" : "input, dialog";
  const taken = event.target instanceof Element && event.target.closest(owners);
  if (!action || taken || event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey)
    return;
  event.preventDefault();
  action();
}

/** Keys that work anywhere on the page while the component is shown. */
export function useKeys(actions: Actions): void {
  useLayoutEffect(() => {
    const listener = (event: KeyboardEvent) => press(event, actions);
    addEventListener("keydown", listener);
    return () => removeEventListener("keydown", listener);
  });
}
