type Value<T> = (item: T) => number | null | undefined;

export function sum<T>(items: readonly T[], value: Value<T>): number {
  return items.reduce((total, item) => total + (value(item) ?? 0), 0);
}

/** Never below 0, as it scales bars. `Math.max(...items)` would overflow the stack. */
export function largest<T>(items: readonly T[], value: Value<T>): number {
  return items.reduce((most, item) => Math.max(most, value(item) ?? 0), 0);
}

export function measured<T>(items: readonly T[], value: Value<T>): boolean {
  return items.some((item) => value(item) != null);
}

export function descending<T>(items: readonly T[], value: Value<T>): T[] {
  return [...items].sort((a, b) => (value(b) ?? -1) - (value(a) ?? -1));
}

export function clamp(value: number, low: number, high: number): number {
  return Math.max(low, Math.min(high, value));
}

export function matches(query: string, ...texts: (string | null | undefined)[]): boolean {
  const needle = query.trim().toLowerCase();
  return texts.some((text) => text?.toLowerCase().includes(needle));
}
