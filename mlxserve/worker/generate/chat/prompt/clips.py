"""Spells out clips and long sounds as the parts that a model takes, with the words around them."""

from datetime import timedelta

from msgspec.structs import replace

from mlxserve.core.parts import Clip, Part, Sound
from mlxserve.core.speech import RATE

# Processors drop the rest of a longer one in silence.
_LONGEST_SOUND = 30 * RATE
_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"


def spell_out(parts: list[Part], smolvlm: bool, tells_time: bool) -> list[Part]:
    """`tells_time` is for a processor that writes the times of a native clip itself."""
    spelled: list[Part] = []
    for part in parts:
        if isinstance(part, Sound):
            starts = range(part.first, part.last, _LONGEST_SOUND)
            spelled += [
                replace(part, first=at, last=min(at + _LONGEST_SOUND, part.last)) for at in starts
            ]
        elif not isinstance(part, Clip) or (part.native and tells_time):
            spelled.append(part)
        elif part.native and smolvlm:
            spelled += _as_smolvlm_was_trained(part)
        else:
            spelled.append("\n" * bool(spelled) + lead_sentence(part.times) + "\n")
            spelled += [part] if part.native else part.frames
        if isinstance(part, Clip) and part.speech:
            lines = (f"[{s.start:.1f} to {s.end:.1f} s] {s.text.strip()}\n" for s in part.speech)
            spelled.append("\nWhat is said in this video:\n" + "".join(lines))
    return spelled


def lead_sentence(times: list[float]) -> str:
    decimals = 1 if len({f"{time:.1f}" for time in times}) == len(times) else 3
    listed = ", ".join(f"{time:.{decimals}f}" for time in times)
    frames = "is 1 frame" if len(times) == 1 else f"are {len(times)} frames"
    return f"Here {frames} of a video, taken at {listed} seconds."


def _as_smolvlm_was_trained(clip: Clip) -> list[Part]:
    """mlx-vlm's processor has no video format for this family, and transformers' needs torch."""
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
        head, joint, rest = _TENS.split()[number // 10 - 2], "-", number % 10
    else:
        head, joint, rest = f"{_in_words(number // 100)} hundred", " and ", number % 100
    return head + joint + _in_words(rest) if rest else head
