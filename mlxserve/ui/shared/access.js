// What the page says to someone who may not manage the server's models.

/** Why this browser cannot manage everything, given the reply of /access. Empty for the owner. */
export function whyLocked({ owner, manages_models, single_model }) {
  if (single_model) return "This server was started with one model. To download and choose among several, run `mlxserve serve --open` without `-m`.";
  if (owner) return "";
  const what = manages_models ? "change a model's settings" : "download, delete or configure models";
  return `To ${what}, run \`mlxserve open\` on the server's computer. It opens this page as the owner.`;
}
