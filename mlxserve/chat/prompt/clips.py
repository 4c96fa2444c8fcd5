"""Expands videos and long audio into the parts that a model takes, with text around them."""

import bisect
import itertools
from datetime import timedelta

from msgspec.structs import replace

from mlxserve.protocol.parts import Clip, Part, Sound
from mlxserve.protocol.transcription import RATE, Segment

# Processors silently drop any audio beyond this.
_MAX_AUDIO_SAMPLES = 30 * RATE
# Frames further apart than this are not of one motion.
_PAIRED_SECONDS = 2.0
_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"


def expand_media(parts: list[Part], smolvlm: bool, writes_timestamps: bool) -> list[Part]:
    """Split long audio, and turn each video into frames, timestamps and speech.

    `writes_timestamps` is for a processor that adds a native video's times itself.
    """
    expanded: list[Part] = []
    for part in parts:
        if isinstance(part, Sound):
            for start in range(part.first, part.last, _MAX_AUDIO_SAMPLES):
                last = min(start + _MAX_AUDIO_SAMPLES, part.last)
                expanded.append(replace(part, first=start, last=last))
        elif not isinstance(part, Clip):
            expanded.append(part)
        elif part.native and writes_timestamps:
            expanded += _native_parts(_with_true_times(part))
        elif part.native and smolvlm:
            expanded += _smolvlm_parts(part)
        else:
            line_break = "\n" if expanded else ""
            expanded.append(f"{line_break}{lead_sentence(part.times)}\n")
            expanded += _native_parts(part) if part.native else _picture_parts(part)
    return expanded


def lead_sentence(times: list[float]) -> str:
    """The sentence that tells a model when a video's frames were taken."""
    decimals = 1 if len({f"{time:.1f}" for time in times}) == len(times) else 3
    listed = ", ".join(f"{time:.{decimals}f}" for time in times)
    frames = "is 1 frame" if len(times) == 1 else f"are {len(times)} frames"
    return f"Here {frames} of a video, taken at {listed} seconds."


def _speech_after_frames(clip: Clip) -> list[str]:
    """For each frame, the text of what is said from it until the next, which may be none."""
    spoken: list[list[Segment]] = [[] for _ in clip.frames]
    for segment in clip.speech:
        middle = (segment.start + segment.end) / 2
        spoken[max(bisect.bisect(clip.times, middle) - 1, 0)].append(segment)
    return [_speech_text(segments) for segments in spoken]


def _speech_text(segments: list[Segment]) -> str:
    if not segments:
        return ""
    lines = [f"[{each.start:.1f} to {each.end:.1f} s] {each.text.strip()}\n" for each in segments]
    return "\nSpeech:\n" + "".join(lines)


def _picture_parts(clip: Clip) -> list[Part]:
    parts: list[Part] = []
    for frame, speech in zip(clip.frames, _speech_after_frames(clip), strict=True):
        parts.append(frame)
        if speech:
            parts.append(speech)
    return parts


def _native_parts(clip: Clip) -> list[Part]:
    """A video for the model's processor, in a piece for each stretch between speech."""
    parts: list[Part] = []
    first = 0
    for last, speech in enumerate(_speech_after_frames(clip), 1):
        if speech or last == len(clip.frames):
            frames, times = clip.frames[first:last], clip.times[first:last]
            parts.append(replace(clip, frames=frames, times=times, speech=[]))
            first = last
        if speech:
            parts.append(speech)
    return parts


def _with_true_times(clip: Clip) -> Clip:
    """Qwen merges each two frames, at the mean of their times. So a scene is paired with itself."""
    is_sparse = any(
        late - early > _PAIRED_SECONDS for early, late in itertools.pairwise(clip.times)
    )
    if clip.num_scenes is None or not (clip.scene_times or is_sparse):
        return clip
    frames = [frame for frame in clip.frames for _ in range(2)]
    return replace(clip, frames=frames, times=[time for time in clip.times for _ in range(2)])


def _smolvlm_parts(clip: Clip) -> list[Part]:
    """A video in the format that SmolVLM was trained on.

    mlx-vlm's processor has no video format for this family, and transformers' needs torch.
    """
    from transformers.models.smolvlm import processing_smolvlm as wording

    length = timedelta(seconds=int(clip.duration))
    count = _in_words(len(clip.frames))
    parts: list[Part] = [
        wording.DEFAULT_VIDEO_INTRO.format(frame_count=count, video_duration=length)
    ]
    for time, frame, speech in zip(
        clip.times, clip.frames, _speech_after_frames(clip), strict=True
    ):
        stamp = f"{int(time) // 60:02}:{int(time) % 60:02}"
        parts += [wording.FRAME_TIMESTAMP_MESSAGE.format(timestamp=stamp), frame]
        if speech:
            parts.append(speech.rstrip())
    return [*parts, wording.DEFAULT_MEDIA_OUTTRO]


def _in_words(number: int) -> str:
    if number < 20:
        return _SMALL.split()[number]
    if number < 100:
        head, separator, rest = _TENS.split()[number // 10 - 2], "-", number % 10
    else:
        head, separator, rest = f"{_in_words(number // 100)} hundred", " and ", number % 100
    if not rest:
        return head
    return head + separator + _in_words(rest)
