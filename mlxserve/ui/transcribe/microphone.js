// The microphone, as 16-bit samples at the device's own rate. The server resamples them.

const REFUSALS = {
  NotAllowedError: "The microphone is blocked. Allow it for this page in the browser's settings.",
  NotFoundError: "No microphone was found.",
  NotReadableError: "The microphone cannot be opened. Another program may be using it.",
};

/** Why this page cannot have a microphone at all, if it cannot. */
export function whyNoMicrophone() {
  if (!isSecureContext) {
    return "Browsers give the microphone only to localhost and HTTPS. Open this page on the server's own machine, or through an SSH tunnel or an HTTPS proxy. Files work anywhere.";
  }
  return navigator.mediaDevices && window.AudioWorkletNode ? "" : "This browser cannot record sound.";
}

/** Starts capturing, and passes the samples to `onSound`. `onEnd` is called if the device goes away. */
export async function openMicrophone({ onSound, onEnd, isCall = false }) {
  // Made before any wait: Safari starts one only in the course of a click.
  const context = new AudioContext();
  let stream;
  const release = () => {
    for (const track of stream?.getTracks() ?? []) track.stop();
    if (context.state !== "closed") context.close();
  };
  try {
    await context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
    // These filters cut into words, but without them a call would hear its own answers.
    const audio = { echoCancellation: isCall, noiseSuppression: isCall };
    stream = await navigator.mediaDevices.getUserMedia({ audio });
  } catch (error) {
    release();
    throw new Error(REFUSALS[error.name] ?? `The microphone cannot be opened: ${error.message}`);
  }
  const mono = { channelCount: 1, channelCountMode: "explicit" };
  const capture = new AudioWorkletNode(context, "capture", mono);
  const drained = Promise.withResolvers();
  capture.port.onmessage = ({ data: { samples, isLast } }) => {
    if (samples.length) onSound(samples);
    if (isLast) drained.resolve();
  };
  // Its output is silence, but some browsers run only what leads to the speakers.
  context.createMediaStreamSource(stream).connect(capture).connect(context.destination);
  stream.getAudioTracks()[0].addEventListener("ended", onEnd);
  return {
    rate: context.sampleRate,
    release,
    async drain() {
      capture.port.postMessage(null);
      if (context.state === "running") await drained.promise;
      capture.port.onmessage = null;
      release();
    },
  };
}
