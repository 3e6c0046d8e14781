import type { ComponentChildren } from "preact";
import type { Line } from "../payload";
import { LineLink, LineText } from "./LineLink";

interface Props {
  name: string | undefined;
  line: Line | null;
  hint: string;
  children?: ComponentChildren;
}

/** The bar under a canvas. It says in text what is selected, for screen readers too. */
export function Selection({ name, line, hint, children }: Props) {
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
              <span class="clip">
                <LineText line={line} />
              </span>
            </div>
          )}
        </>
      )}
    </div>
  );
}
