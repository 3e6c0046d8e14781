import type { ComponentChildren } from "preact";
import type { Line } from "../payload";
import { labelOf, useReport } from "../report";
import { LineLink, LineText } from "./LineLink";
import { Tooltip, type Pointer } from "./Tooltip";

interface Props {
  name: string | undefined;
  line: Line | null;
  children?: ComponentChildren;
}

/** The bar under a canvas. It says in text what is selected, for screen readers too. */
export function Selection({ name, line, hint, children }: Props & { hint: string }) {
  return (
    <div class="selection" role="status">
      {name === undefined ? (
        <span class="note">{hint}</span>
      ) : (
        <>
          <div>
            <code class="clip name" title={name}>
              {name}
            </code>
            {children}
          </div>
          {line && (
            <div>
              <LineLink line={line} />
              <span>
                <LineText line={line} />
              </span>
            </div>
          )}
        </>
      )}
    </div>
  );
}

/** The same, for what the pointer is over. */
export function Hovered({ at, name, line, children }: Props & { at: Pointer }) {
  const report = useReport();
  return (
    <Tooltip at={at}>
      <code class="name">{name}</code>
      <div>{children}</div>
      {line && <div class="note">{labelOf(report, line)}</div>}
      {line && (
        <div class="clip">
          <LineText line={line} />
        </div>
      )}
    </Tooltip>
  );
}
