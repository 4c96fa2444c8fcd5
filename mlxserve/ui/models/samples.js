// The last minutes of throughput and memory, from successive lists of the models.

export const SPAN_SECONDS = 120;

export const memoryOf = (worker = {}) => [
  (worker.weight_bytes ?? 0) + (worker.adapter_bytes ?? 0),
  worker.sequence_bytes ?? 0,
  worker.prefix_cache_bytes ?? 0,
];

export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

export class Samples {
  /** The samples. Each has its `time` in seconds, `tokens` a second, and `memory` by kind. */
  all = [];
  #totals = new Map();

  add(models, time) {
    // A worker that has not loaded its weights holds none of them yet.
    const loaded = models.map(({ worker }) => worker).filter((worker) => worker?.generated_tokens !== undefined);
    // A model's adapters and presets list its worker too.
    const workers = [...new Map(loaded.map((worker) => [worker.pid, worker])).values()];
    const previous = this.all.at(-1);
    // By process, since a model that is loaded again counts from zero.
    const gained = workers.map((worker) => Math.max(0, worker.generated_tokens - (this.#totals.get(worker.pid) ?? 0)));
    // Two looks in quick succession would make a spike of a single token.
    if (previous && time - previous.time < 0.5) return;
    this.#totals = new Map(workers.map((worker) => [worker.pid, worker.generated_tokens]));
    this.all.push({
      time,
      tokens: previous ? sum(gained) / (time - previous.time) : 0,
      memory: [0, 1, 2].map((kind) => sum(workers.map((worker) => memoryOf(worker)[kind]))),
    });
    // One from before the span stays, so that the line reaches the edge.
    while (this.all[1]?.time < time - SPAN_SECONDS) this.all.shift();
  }
}
