import type { ComponentChildren } from "preact";
import { plural } from "../lib/format";
import { Link } from "./Link";

interface CardProps {
  title: ComponentChildren;
  note?: ComponentChildren;
  children: ComponentChildren;
}

export function Card({ title, note, children }: CardProps) {
  return (
    <section class="card">
      <header>
        <h2>{title}</h2>
        {note && <div class="note">{note}</div>}
      </header>
      {children}
    </section>
  );
}

/** What a view shows when it has no data: why, and how to get some. */
export function Empty({ title, children }: { title: string; children: ComponentChildren }) {
  return (
    <section class="empty">
      <h2>{title}</h2>
      <p>{children}</p>
    </section>
  );
}

interface StatProps {
  label: string;
  value: string;
  note?: string;
  /** The view that has more. */
  view?: string;
}

export function Stat({ label, value, note, view }: StatProps) {
  return (
    <div class="stat">
      <dt>{view ? <Link to={{ view, params: {} }}>{label}</Link> : label}</dt>
      <dd>
        {value}
        {note && <small>{note}</small>}
      </dd>
    </div>
  );
}

export function Warnings({ warnings }: { warnings: { id: string; message: string }[] }) {
  if (!warnings.length) return null;
  return (
    <details class="warnings" open={warnings.length <= 2}>
      <summary>{plural(warnings.length, "warning")}</summary>
      <ul>
        {warnings.map(({ id, message }) => (
          <li>
            <span class="badge">{id}</span>
            <Prose text={message} />
          </li>
        ))}
      </ul>
    </details>
  );
}

/** Text in which `backquotes` mark code. */
export function Prose({ text }: { text: string }) {
  return <>{text.split(/`([^`]+)`/).map((part, i) => (i % 2 ? <code>{part}</code> : part))}</>;
}
