import type { ComponentChildren } from "preact";

export interface Pointer {
  clientX: number;
  clientY: number;
}

/** Floats beside the pointer, on the side that has room. */
export function Tooltip({ at, children }: { at: Pointer; children: ComponentChildren }) {
  const { clientX: x, clientY: y } = at;
  const style = {
    ...(x < innerWidth / 2 ? { left: `${x + 14}px` } : { right: `${innerWidth - x + 2}px` }),
    ...(y < innerHeight - 160 ? { top: `${y + 16}px` } : { bottom: `${innerHeight - y + 10}px` }),
  };
  return (
    <div class="tooltip" role="tooltip" style={style}>
      {children}
    </div>
  );
}
