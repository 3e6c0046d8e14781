/** Drawing that the flame graph and the timeline share. */

export const ROW = 20;
const PADDING = 4;

export type Colour = (name: string) => string;

/** Clears the canvas and sizes it in CSS pixels, sharp on dense screens. */
export function blank(canvas: HTMLCanvasElement, width: number, height: number, colour: Colour) {
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  canvas.style.width = `${width}px`;
  canvas.style.height = `${height}px`;
  const context = canvas.getContext("2d")!;
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = `11px ${colour("mono")}`;
  context.textBaseline = "middle";
  return context;
}

export interface Box {
  x: number;
  y: number;
  width: number;
}

/** Returns a function that draws one labelled box. The font is monospaced: one measure serves. */
export function boxPainter(context: CanvasRenderingContext2D, colour: Colour) {
  const letter = context.measureText("m").width;
  return ({ x, y, width }: Box, kind: string, label: () => string, faded: boolean) => {
    context.globalAlpha = faded ? 0.25 : 1;
    context.fillStyle = colour(`fill-${kind}`) || colour("fill-other");
    context.fillRect(x, y, width > 3 ? width - 1 : Math.max(width, 0.6), ROW - 1);
    const room = Math.floor((width - 2 * PADDING) / letter);
    if (room >= 3) {
      const whole = label();
      const text = whole.length > room ? whole.replace(/^aten::/, "") : whole;
      context.globalAlpha = faded ? 0.45 : 1;
      context.fillStyle = colour("text");
      const shown = text.length > room ? `${text.slice(0, room - 1)}…` : text;
      context.fillText(shown, x + PADDING, y + ROW / 2);
    }
    context.globalAlpha = 1;
  };
}

export function outline(context: CanvasRenderingContext2D, box: Box, colour: Colour): void {
  context.strokeStyle = colour("text");
  context.lineWidth = 1.5;
  context.strokeRect(box.x + 0.75, box.y + 0.75, Math.max(1, box.width - 2.5), ROW - 2.5);
}
