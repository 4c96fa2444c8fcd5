// Plays speech as it arrives: mono 16-bit samples, in pieces that follow one another without a gap.

export const SAMPLE_RATE = 24_000;
// Sound starts this late, so that a piece which is slow to come leaves no gap.
const LEAD_SECONDS = 0.15;

/** Must be called in the course of a click, or Safari allows no sound. */
export function openPlayer() {
  const context = new AudioContext({ sampleRate: SAMPLE_RATE });
  let pieces = [];
  let ended = Promise.resolve();
  return {
    play(samples) {
      const buffer = new AudioBuffer({ length: samples.length, sampleRate: SAMPLE_RATE });
      buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 2 ** 15), 0);
      const source = new AudioBufferSourceNode(context, { buffer });
      source.connect(context.destination);
      let start = pieces.at(-1)?.end ?? 0;
      if (start <= context.currentTime) start = context.currentTime + LEAD_SECONDS;
      source.start(start);
      pieces.push({ source, start, end: start + buffer.duration });
      ended = new Promise((resolve) => source.addEventListener("ended", resolve));
    },
    /** Resolves once all that it has been given so far is played, or stopped. */
    ended: () => ended,
    /** Falls silent, and returns how many seconds were heard since the last stop. */
    stop() {
      let heard = 0;
      for (const { source, start, end } of pieces) {
        source.stop();
        heard += Math.max(Math.min(context.currentTime, end) - start, 0);
      }
      pieces = [];
      return heard;
    },
    close: () => context.close(),
  };
}
