import { useLayoutEffect, useState } from "preact/hooks";

/** A value outside the component tree that components can follow. */
export function store<T>(value: T) {
  const listeners = new Set<(value: T) => void>();
  return {
    get: () => value,
    set(next: T) {
      value = next;
      listeners.forEach((listener) => listener(next));
    },
    use(): T {
      const [, update] = useState(value);
      useLayoutEffect(() => {
        listeners.add(update);
        return () => void listeners.delete(update);
      }, []);
      return value;
    },
  };
}
