import type { ComponentChildren } from "preact";
import { useRef } from "preact/hooks";
import { count } from "../lib/format";
import { useKeys } from "../lib/keys";
import { adjust, usePlace } from "../lib/place";
import { focusView } from "../lib/position";

interface ButtonProps {
  label?: string;
  class?: string;
  disabled?: boolean;
  onClick: () => void;
  children: ComponentChildren;
}

/** Unlike a disabled `button`, it keeps the focus. */
export function Button({ label, disabled, onClick, ...rest }: ButtonProps) {
  return (
    <button
      aria-label={label}
      aria-disabled={disabled}
      onClick={() => disabled || onClick()}
      {...rest}
    />
  );
}

interface SearchProps<Match> {
  label: string;
  matches: Match[];
  /** Where matches stay among the rest, these lead from one to the next. */
  current?: Match | null;
  onShow?: (match: Match) => void;
  /** More to say of the matches. */
  children?: ComponentChildren;
}

/** A search box whose text is the place's `q`. */
export function Search<Match>({ label, matches, current, onShow, children }: SearchProps<Match>) {
  const input = useRef<HTMLInputElement>(null);
  const query = usePlace().params.q ?? "";
  const at = current == null ? -1 : matches.indexOf(current);
  const total = matches.length;
  const step = (by: number) => () => {
    if (query && total) onShow?.(matches.at(at < 0 ? Math.min(by, 0) : (at + by) % total)!);
  };
  useKeys({
    "/": () => input.current?.select(),
    ...(query && onShow && { n: step(1), p: step(-1) }),
  });
  const onKeyDown = (event: KeyboardEvent) => {
    if (event.key === "Enter") step(event.shiftKey ? -1 : 1)();
    if (event.key !== "Escape") return;
    event.preventDefault();
    focusView();
  };
  return (
    <div class="search" role="search">
      <input
        ref={input}
        type="search"
        aria-label={label}
        placeholder={`${label}  ( / )`}
        spellcheck={false}
        value={query}
        onInput={(event) => adjust({ q: event.currentTarget.value })}
        onKeyDown={onKeyDown}
      />
      {query && onShow && (
        <>
          <Button label="Previous match" disabled={!total} onClick={step(-1)}>
            ‹
          </Button>
          <Button label="Next match" disabled={!total} onClick={step(1)}>
            ›
          </Button>
        </>
      )}
      {query && (
        <output>
          {at >= 0 && `${count(at + 1)} of `}
          {total ? count(total) : "No"} {total === 1 ? "match" : "matches"}
          {total > 0 && children}
        </output>
      )}
    </div>
  );
}

interface ChoiceProps {
  label: string;
  options: string[];
  value: string;
  onChange: (value: string) => void;
}

export function Choice({ label, options, value, onChange }: ChoiceProps) {
  if (options.length < 2) return null;
  return (
    <div class="choice" role="group" aria-label={label}>
      {options.map((option) => (
        <button aria-pressed={option === value} onClick={() => onChange(option)}>
          {option}
        </button>
      ))}
    </div>
  );
}

/** A button that turns one of the place's parameters on and off. */
export function Switch({ param, children }: { param: string; children: string }) {
  const on = !!usePlace().params[param];
  return (
    <button aria-pressed={on} onClick={() => adjust({ [param]: on ? undefined : "1" })}>
      {children}
    </button>
  );
}
