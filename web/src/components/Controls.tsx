import { useRef } from "preact/hooks";
import { useKeys } from "../lib/keys";
import { adjust, usePlace } from "../lib/place";

/** A search box whose text is the place's `q`. */
export function Search({ label }: { label: string }) {
  const input = useRef<HTMLInputElement>(null);
  useKeys({ "/": () => input.current?.select() });
  return (
    <input
      ref={input}
      type="search"
      aria-label={label}
      placeholder={`${label}  ( / )`}
      spellcheck={false}
      value={usePlace().params.q ?? ""}
      onInput={(event) => adjust({ q: event.currentTarget.value })}
      onKeyDown={(event) => event.key === "Escape" && event.currentTarget.blur()}
    />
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
