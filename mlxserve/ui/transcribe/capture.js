// On the audio thread: gathers the microphone's sound into tenths of a second of 16-bit samples.

registerProcessor(
  "capture",
  class extends AudioWorkletProcessor {
    samples = new Int16Array(Math.round(sampleRate / 10));
    filled = 0;

    constructor() {
      super();
      // Any message asks for the last of the sound.
      this.port.onmessage = () => this.send(true);
    }

    send(isLast) {
      this.port.postMessage({ samples: this.samples.slice(0, this.filled), isLast });
      this.filled = 0;
    }

    process([[channel = []]]) {
      for (const value of channel) {
        this.samples[this.filled++] = Math.max(-1, Math.min(1, value)) * 32767;
        if (this.filled === this.samples.length) this.send(false);
      }
      return true;
    }
  },
);
