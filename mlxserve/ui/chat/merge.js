// A three-way merge of plain data, so that two tabs can change one chat.

export const same = (a, b) => a === b || JSON.stringify(a) === JSON.stringify(b);

const isObject = (value) => typeof value === "object" && value !== null;

/** What `base` becomes with both my changes and theirs. Undefined stands for what is not there. */
export function merge(base, mine, theirs, key) {
  if (same(mine, base)) return theirs;
  if (same(theirs, base) || same(theirs, mine)) return mine;
  // What one tab deleted stays deleted, though the other was still writing to it.
  if (mine === undefined || theirs === undefined) return undefined;
  if (Array.isArray(mine) && Array.isArray(theirs)) return mergeLists(base ?? [], mine, theirs);
  if (isObject(mine) && isObject(theirs)) {
    const keys = Object.keys({ ...theirs, ...mine });
    return Object.fromEntries(keys.map((name) => [name, merge(base?.[name], mine[name], theirs[name], name)]));
  }
  if (key !== "text" || mine.startsWith(theirs)) return mine;
  return theirs.startsWith(mine) ? theirs : `${theirs}\n${mine}`;
}

/** Merges lists of objects by their ids. Theirs come first, and then what only I have. */
function mergeLists(...lists) {
  const [base, mine, theirs] = lists.map((list) => new Map(list.map((item) => [item.id, item])));
  const ids = new Set([...theirs.keys(), ...mine.keys()]);
  return [...ids].map((id) => merge(base.get(id), mine.get(id), theirs.get(id))).filter(Boolean);
}
