import { store } from "./store";

const system = matchMedia("(prefers-color-scheme: dark)");
const dark = store(system.matches);

function setDark(value: boolean): void {
  document.documentElement.dataset.theme = value ? "dark" : "light";
  dark.set(value);
}

/** The reader's choice lasts through a reload, where the page may keep anything. */
function chosen(theme?: string): string | null {
  try {
    if (theme) sessionStorage.setItem("torchblame-theme", theme);
    return sessionStorage.getItem("torchblame-theme");
  } catch {
    return null;
  }
}

setDark(chosen() ? chosen() === "dark" : system.matches);
system.addEventListener("change", () => setDark(system.matches));

export const useDark = dark.use;

export function toggleTheme(): void {
  setDark(!dark.get());
  chosen(dark.get() ? "dark" : "light");
}

/** The stylesheet's custom properties, for a canvas. Valid until the theme changes. */
export function palette(): (name: string) => string {
  const style = getComputedStyle(document.documentElement);
  const known = new Map<string, string>();
  return (name) => {
    if (!known.has(name)) known.set(name, style.getPropertyValue(`--${name}`).trim());
    return known.get(name)!;
  };
}
