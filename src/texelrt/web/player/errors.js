/**
 * An error under the name that it has in Python.
 * @param {"DeviceError" | "InputError" | "ModelError" | "OptionError"} name
 * @param {string} message
 */
export function fault(name, message) {
  return Object.assign(new Error(message), { name });
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/** @param {string} detail */
export function lostDevice(detail) {
  return fault("DeviceError", `the GPU was lost (${detail}); load the model again`);
}

/** @param {Iterable<string>} names */
export function listed(names) {
  return [...names].map((name) => JSON.stringify(name)).join(", ");
}
