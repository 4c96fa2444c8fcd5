// Small values that outlast a reload. A browser may refuse to store, and the page must still work.

// Other programs that have used this port share its storage.
const PREFIX = "mlxserve.";

function over(storage) {
  return {
    get(name, otherwise = null) {
      try {
        return JSON.parse(window[storage].getItem(PREFIX + name)) ?? otherwise;
      } catch {
        return otherwise;
      }
    },
    /** Stores a value, or removes it if null. Returns whether that worked. */
    set(name, value) {
      try {
        if (value === null) window[storage].removeItem(PREFIX + name);
        else window[storage].setItem(PREFIX + name, JSON.stringify(value));
        return true;
      } catch {
        return false;
      }
    },
    /** Calls `listener` when another tab stores this value. */
    watch(name, listener) {
      addEventListener("storage", ({ key, newValue }) => key === PREFIX + name && newValue && listener());
    },
  };
}

export const lasting = over("localStorage");
export const thisTab = over("sessionStorage");
