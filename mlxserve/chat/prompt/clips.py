"""Expands videos and long audio into the parts that a model takes, with text around them."""

from datetime import timedelta

from msgspec.structs import replace

from mlxserve.protocol.parts import Clip, Part, Sound
from mlxserve.protocol.transcription import RATE

# Processors silently drop any audio beyond this.
_MAX_AUDIO_SAMPLES = 30 * RATE
_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"


def expand_media(parts: list[Part], smolvlm: bool, writes_timestamps: bool) -> list[Part]:
    """Split long audio, and turn each video into frames, timestamps and a transcript.

    `writes_timestamps` is for a processor that adds a native video's times itself.
    """
    expanded: list[Part] = []
    for part in parts:
        if isinstance(part, Sound):
            starts = range(part.first, part.last, _MAX_AUDIO_SAMPLES)
            expanded += [
                replace(part, first=start, last=min(start + _MAX_AUDIO_SAMPLES, part.last))
                for start in starts
            ]
        elif not isinstance(part, Clip) or (part.native and writes_timestamps):
            expanded.append(part)
        elif part.native and smolvlm:
            expanded += _smolvlm_video_parts(part)
        else:
            expanded.append("\n" * bool(expanded) + lead_sentence(part.times) + "\n")
            expanded += [part] if part.native else part.frames
        if isinstance(part, Clip) and part.speech:
            lines = (
                f"[{segment.start:.1f} to {segment.end:.1f} s] {segment.text.strip()}\n"
                for segment in part.speech
            )
            expanded.append("\nWhat is said in this video:\n" + "".join(lines))
    return expanded


def lead_sentence(times: list[float]) -> str:
    """The sentence that tells a model when a video's frames were taken."""
    decimals = 1 if len({f"{time:.1f}" for time in times}) == len(times) else 3
    listed = ", ".join(f"{time:.{decimals}f}" for time in times)
    frames = "is 1 frame" if len(times) == 1 else f"are {len(times)} frames"
    return f"Here {frames} of a video, taken at {listed} seconds."


def _smolvlm_video_parts(clip: Clip) -> list[Part]:
    """A video in the format that SmolVLM was trained on.

    mlx-vlm's processor has no video format for this family, and transformers' needs torch.
    """
    from transformers.models.smolvlm import processing_smolvlm as wording

    length = timedelta(seconds=int(clip.duration))
    count = _in_words(len(clip.frames))
    parts: list[Part] = [
        wording.DEFAULT_VIDEO_INTRO.format(frame_count=count, video_duration=length)
    ]
    for time, frame in zip(clip.times, clip.frames, strict=True):
        stamp = f"{int(time) // 60:02}:{int(time) % 60:02}"
        parts += [wording.FRAME_TIMESTAMP_MESSAGE.format(timestamp=stamp), frame]
    return [*parts, wording.DEFAULT_MEDIA_OUTTRO]


def _in_words(number: int) -> str:
    if number < 20:
        return _SMALL.split()[number]
    if number < 100:
        head, separator, rest = _TENS.split()[number // 10 - 2], "-", number % 10
    else:
        head, separator, rest = f"{_in_words(number // 100)} hundred", " and ", number % 100
    return head + separator + _in_words(rest) if rest else head
