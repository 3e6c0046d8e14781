import { highlight, type Piece } from "../lib/highlight";

export function Pieces({ pieces }: { pieces: Piece[] }) {
  return (
    <>{pieces.map(({ text, type }) => (type ? <span class={`t-${type}`}>{text}</span> : text))}</>
  );
}

/** One line of Python, out of its context. */
export function Code({ text }: { text: string }) {
  return (
    <code class="python" title={text}>
      <Pieces pieces={highlight(text)[0]!} />
    </code>
  );
}
