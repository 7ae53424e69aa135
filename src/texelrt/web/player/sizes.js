/** @import { Formula, Plan, Step } from "./format.js" */
import { fault } from "./errors.js";

/** Operations in one submit. A system resets a GPU that is busy for about two seconds. */
const SUBMIT_WORK = 2 ** 34;

/** @type {Record<string, (a: number, b: number) => boolean>} */
const COMPARISONS = {
  "==": (a, b) => a === b,
  "!=": (a, b) => a !== b,
  ">=": (a, b) => a >= b,
  ">": (a, b) => a > b,
  "<": (a, b) => a < b,
};

/**
 * @param {Formula} formula
 * @param {number[]} rows the values of the rows before it
 * @param {number[]} open
 */
function evaluate(formula, rows, open) {
  switch (formula[0]) {
    case "size":
      return open[formula[1]];
    case "sum": {
      const [, ...terms] = formula;
      let total = 0;
      for (const [factor, ...rest] of terms) total += rest.reduce((n, at) => n * rows[at], factor);
      return total;
    }
    case "quotient":
      return Math.floor(rows[formula[1]] / rows[formula[2]]);
    case "root":
      return Math.max(1, Math.ceil(Math.sqrt(Math.max(rows[formula[1]], 0))));
    case "lookup": {
      const [, table, ...rest] = formula;
      return table[rest.map((at) => rows[at]).join()] ?? NaN;
    }
  }
}

/**
 * The plan for these values of the open sizes, and the value of each of its rows.
 * @param {Plan[]} plans
 * @param {number[]} open
 */
export function choosePlan(plans, open) {
  for (const plan of plans) {
    /** @type {number[]} */
    const sizes = [];
    for (const formula of plan.sizes) sizes.push(evaluate(formula, sizes, open));
    const holds = plan.guards.every(
      ([row, test, value]) => Number.isFinite(sizes[row]) && COMPARISONS[test](sizes[row], value),
    );
    if (holds) return { plan, sizes };
  }
  throw fault("ModelError", `no plan serves the sizes ${open}; export the model again`);
}

/**
 * The steps before which a new submit starts.
 * @param {Step[]} steps
 * @param {number[]} sizes
 */
export function pauses(steps, sizes) {
  let work = 0;
  return steps.map((step, at) => {
    work += sizes[step.work];
    if (!at || work <= SUBMIT_WORK) return false;
    work = sizes[step.work];
    return true;
  });
}

/**
 * Gives each slot that is no weight a place that nothing alive is in. Places are reused from the
 * last shape, and those that this shape leaves idle are freed.
 * @template {{ bytes: number, free(): void }} Place
 * @param {Plan} plan
 * @param {Set<Place>} owned all places, before and after
 * @param {(place: Place, slot: number) => boolean} holds
 * @param {(slot: number) => Place} make
 */
export function placeSlots(plan, owned, holds, make) {
  const uses = [
    plan.inputs.map((part) => part.slot),
    ...plan.steps.map((step) => step.slots),
    plan.outputs.flatMap((output) => output.parts.map((part) => part.slot)),
  ].map((slots) => slots.flatMap((n) => (n !== null && !("weight" in plan.slots[n]) ? [n] : [])));
  const lastUse = new Map(uses.flatMap((slots, at) => slots.map((slot) => [slot, at])));
  const idle = new Set(owned);
  /** @type {Place[]} */
  const places = [];
  for (const [at, slots] of uses.entries()) {
    for (const slot of slots) {
      if (places[slot]) continue;
      const fitting = [...idle].filter((place) => holds(place, slot));
      places[slot] = fitting.sort((a, b) => a.bytes - b.bytes)[0] ?? make(slot);
      owned.add(places[slot]);
      idle.delete(places[slot]);
    }
    for (const slot of slots) if (lastUse.get(slot) === at) idle.add(places[slot]);
  }
  const used = new Set(places);
  for (const place of owned) if (!used.has(place) && owned.delete(place)) place.free();
  return places;
}
