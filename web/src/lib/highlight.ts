import Prism from "prismjs/components/prism-core";
import "prismjs/components/prism-python";

// Otherwise Prism searches the page for code to rewrite as HTML.
Prism.manual = true;

// Its grammar colours a function only where it is defined.
const python = Prism.languages.insertBefore("python", "number", { call: /\b[a-z_]\w*(?=\()/i });

export interface Piece {
  text: string;
  type: string;
}

/** Python source as pieces of text, line by line. No markup is made, so source stays text. */
export function highlight(source: string): Piece[][] {
  const lines: Piece[][] = [[]];
  const add = (stream: Prism.TokenStream, type: string): void => {
    if (Array.isArray(stream)) stream.forEach((part) => add(part, type));
    else if (typeof stream !== "string") add(stream.content, stream.type);
    else
      stream.split(/\r\n|\r|\n/).forEach((text, index) => {
        if (index > 0) lines.push([]);
        if (text) lines.at(-1)!.push({ text, type });
      });
  };
  add(Prism.tokenize(source, python), "");
  return lines;
}
