// A transcript's paragraphs. The server has the same rules, in `paragraphs.py`.

// The pause that begins a paragraph after a sentence, and the one that does so anywhere.
const PAUSE_SECONDS = 1.5;
const LONG_PAUSE_SECONDS = 4;
// A paragraph of this many characters ends with its sentence, for speakers who never pause.
const LONG_PARAGRAPH = 800;
const ENDS_SENTENCE = /[\p{Sentence_Terminal}…][\p{Pe}\p{Pf}"' ]*$/u;
// Chinese and Japanese are written without spaces.
const UNSPACED = /^[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]/;

/** For each segment, whether it begins a paragraph. */
export function paragraphStarts(segments) {
  let length = 0;
  return segments.map((segment, index) => {
    const starts = index === 0 || isBreak(segments[index - 1], segment, length);
    if (starts) length = segment.text.trimStart().length;
    else length += segment.text.length;
    return starts;
  });
}

function isBreak(last, segment, length) {
  if (segment.speaker !== last.speaker) return true;
  // Whisper's segments take in the silence around them, and its words do not.
  const pause = (segment.words?.[0] ?? segment).start - (last.words?.at(-1) ?? last).end;
  if (ENDS_SENTENCE.test(last.text)) return pause >= PAUSE_SECONDS || length >= LONG_PARAGRAPH;
  return pause >= LONG_PAUSE_SECONDS;
}

/** The text, with a blank line between paragraphs and the name of each new speaker. */
export function asText(segments) {
  const paragraphs = [];
  const starts = paragraphStarts(segments);
  segments.forEach(({ text, speaker }, index) => {
    if (starts[index]) {
      const isNewSpeaker = speaker && speaker !== segments[index - 1]?.speaker;
      paragraphs.push(isNewSpeaker ? `${speaker}: ${text.trim()}` : text.trim());
    } else {
      paragraphs[paragraphs.length - 1] += UNSPACED.test(text) ? text.trim() : ` ${text.trim()}`;
    }
  });
  return paragraphs.join("\n\n");
}
