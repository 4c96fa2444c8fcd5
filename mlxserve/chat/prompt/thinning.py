"""Thins a prompt's clips to what the context holds, and tells the user what was left out."""

import bisect
import math
from collections.abc import Callable

from msgspec.structs import replace

from mlxserve.chat.prompt.builder import PromptBuilder
from mlxserve.chat.prompt.clips import expand_media
from mlxserve.chat.prompt.escape import MARK
from mlxserve.protocol.clock import format_clock
from mlxserve.protocol.notices import notify
from mlxserve.protocol.parts import Clip, Part, Picture, Sound
from mlxserve.protocol.request import ChatPrompt, Prompt, TextPrompt

_MAX_REPLY_TOKENS = 2048


def thin_clips(prompt: Prompt, builder: PromptBuilder) -> Prompt:
    """Return the prompt with as many frames, and as much speech, as leave room for a reply."""
    clips = [part for part in prompt_parts(prompt) if isinstance(part, Clip)]
    if not clips or builder.processor is None:
        return prompt
    counter = _Counter(builder)
    needs = [counter.part(clip) for clip in clips]
    step = max(builder.context_length // 8, 1)
    free = builder.context_length - min(step, _MAX_REPLY_TOKENS) - counter.all_but_clips(prompt)
    if sum(needs) <= free:
        return prompt
    # In steps, so that the next turns mostly get the same frames, and find them in the cache.
    # A conversation that leaves them less than a quarter is itself too long.
    room = max(free // step, 2) * step
    thinned = (
        _thinned(clip, share, counter.part)
        for clip, share in zip(clips, _fair_shares(needs, room), strict=True)
    )
    return _with_clips(prompt, lambda _: next(thinned))


def prompt_parts(prompt: Prompt) -> list[Part]:
    if isinstance(prompt, ChatPrompt):
        return [part for message in prompt.messages for part in message.parts]
    return prompt.media or []


class _Counter:
    """Counts the tokens of parts, without processing their pixels."""

    def __init__(self, builder: PromptBuilder) -> None:
        assert builder.processor
        self._builder = builder
        self._processor = builder.processor
        self._media_tokens: dict[str, int] = {}

    def all_but_clips(self, prompt: Prompt) -> int:
        media = [part for part in prompt_parts(prompt) if isinstance(part, Picture | Sound)]
        total = sum(map(self.part, media))
        if isinstance(prompt, ChatPrompt):
            without_clips = _with_clips(prompt, lambda _: "")
            assert isinstance(without_clips, ChatPrompt)
            text, _ = self._builder.render(without_clips)
        elif isinstance(prompt, TextPrompt):
            text = prompt.text
        else:
            return total + len(prompt.tokens)
        self._builder.check_fits(text.replace(MARK, ""), "messages")
        return total + len(self._builder.tokenizer.encode_apart(text.split(MARK)))

    def part(self, part: Part) -> int:
        processor = self._processor
        total = 0
        for piece in expand_media([part], processor.smolvlm_video, processor.writes_timestamps):
            if isinstance(piece, str):
                total += len(self._builder.tokenizer.encode(piece))
            elif isinstance(piece, Clip):
                # Qwen takes frames in pairs.
                pair = replace(piece, frames=piece.frames[:1] * 2, times=[piece.duration] * 2)
                total += math.ceil(len(piece.frames) / 2) * self._media(pair)
            elif isinstance(piece, Picture | Sound):
                total += self._media(piece)
        return total

    def _media(self, item: Picture | Clip | Sound) -> int:
        text = self._processor.placeholder_text(item)
        if text not in self._media_tokens:
            self._media_tokens[text] = len(self._builder.tokenizer.encode(text))
        return self._media_tokens[text]


def _fair_shares(needs: list[int], room: int) -> list[int]:
    """Divide room equally, but give what one does not need to the others."""
    shares = [0] * len(needs)
    for num_served, index in enumerate(sorted(range(len(needs)), key=needs.__getitem__)):
        shares[index] = min(needs[index], room // (len(needs) - num_served))
        room -= shares[index]
    return shares


def _thinned(clip: Clip, room: int, count: Callable[[Clip], int]) -> Clip:
    """Fit a clip in `room` tokens. If both need it, its frames and its speech get half each."""
    silent = replace(clip, speech=[])
    frames_need = count(silent)
    frames_room, _ = _fair_shares([frames_need, count(clip) - frames_need], room)

    def most_that_fit(total: int, tokens: Callable[[int], int], limit: int) -> int:
        return bisect.bisect(range(1, total + 1), limit, key=tokens)

    num_frames = most_that_fit(
        len(clip.frames), lambda number: count(_with_frames(silent, number)), frames_room
    )
    fewer = _with_frames(clip, max(num_frames, 1))
    num_segments = most_that_fit(
        len(clip.speech), lambda number: count(replace(fewer, speech=clip.speech[:number])), room
    )

    cause = "the context holds no more. Ask about a part with `start` and `end`"
    if len(fewer.frames) < len(clip.frames):
        what = f"all but {len(fewer.frames)} of a clip's {len(clip.frames)} frames"
        if len(fewer.scene_times) < len(clip.scene_times):
            what += f", and so all but {len(fewer.scene_times)} of its {clip.num_scenes} scenes"
        notify(f"left out {what}: {cause}", clip.where)
    if num_segments < len(clip.speech):
        cut = format_clock(clip.speech[num_segments].start)
        notify(f"left out what is said in a clip after {cut}: {cause}", clip.where)
    return replace(fewer, speech=clip.speech[:num_segments])


def _with_frames(clip: Clip, count: int) -> Clip:
    """Keep this many frames: the most important scenes, and then the others evenly."""
    scene_times = clip.scene_times[:count]
    others = [time for time in clip.times if time not in clip.scene_times]
    num_others = count - len(scene_times)
    spacing = (len(others) - 1) / max(num_others - 1, 1)
    kept = {*scene_times, *(others[round(index * spacing)] for index in range(num_others))}
    frames = [frame for frame, time in zip(clip.frames, clip.times, strict=True) if time in kept]
    return replace(clip, frames=frames, times=sorted(kept), scene_times=scene_times)


def _with_clips(prompt: Prompt, change: Callable[[Clip], Part]) -> Prompt:
    def changed(parts: list[Part]) -> list[Part]:
        return [change(part) if isinstance(part, Clip) else part for part in parts]

    if isinstance(prompt, ChatPrompt):
        messages = [replace(turn, parts=changed(turn.parts)) for turn in prompt.messages]
        return replace(prompt, messages=messages)
    return replace(prompt, media=changed(prompt.media or []))
