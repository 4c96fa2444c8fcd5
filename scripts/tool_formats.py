"""Report how many of a folder's chat templates have their own tool calls read back.

uv run scripts/tool_formats.py FOLDER

Each .jinja file renders replies, which are cut where the server would stop the model, and parsed
as it would. A template is read back if its calls come out exactly, alone, in parallel and after
text, and if no markup comes out as text when a call is cut short. In every template, plain answers
must stay those answers. Each reply must parse the same when it is split, and with reasoning before
it. The grammar of a required call is then given the template's own.
"""

import itertools
import json
import random
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer as Vocabulary
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from mlxserve.chat.detect.affixes import atoms, shared_start
from mlxserve.chat.detect.probe import ASKED, Call, TemplateProbe
from mlxserve.chat.formats import FORMATS
from mlxserve.chat.output.parser import Markup, OutputParser
from mlxserve.chat.prompt.capabilities import TemplateCapabilities
from mlxserve.chat.prompt.chat import ChatTemplate
from mlxserve.chat.prompt.reasoning import template_options
from mlxserve.chat.prompt.rewrite import definition
from mlxserve.engine.sampling.grammar.matcher import GrammarCompiler
from mlxserve.models.tokenizer import Tokenizer
from mlxserve.protocol.events import CallDelta, CallStarted, Delta, ReasoningDelta
from mlxserve.protocol.request import ChatPrompt, Reasoning, Tool, Tools

# None of these is used in detecting a format.
PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "metric": {"type": "boolean"},
    "note": {"type": "string"},
    "stops": {"type": "array", "items": {"type": "number"}},
    "zip": {"type": "string"},
}
SCHEMA = {
    "type": "object",
    "properties": {key: value | {"description": key} for key, value in PROPERTIES.items()},
    "required": ["city"],
}
TOOLS = [
    Tool("", "get_weather", "Weather", SCHEMA),
    Tool("", "get_time", "Time", {"type": "object", "properties": {}, "required": []}),
]
ARGUMENTS = {"city": "São Paulo", "days": 3, "metric": True, "note": "a < b, {c}"}
ARGUMENTS |= {"stops": [1, 2.5], "zip": "007"}
CALLS: list[Call] = [("get_weather", ARGUMENTS), ("get_time", {})]
SPOKEN = "It is <b>warm</b> [1], to=you."
ANSWERS = [SPOKEN, '{"name": "Ada", "age": 36}', "[get_time] is a tool, as is get_time().", "4"]
THOUGHT = "Is it < 30?"
END = "<eos>"


class Reply(NamedTuple):
    """The text of a reply, and the markup that the server would expect in it."""

    text: str
    markup: Markup


def tokenizer_for(template: Path, folder: Path) -> Tokenizer:
    """A tokenizer of single bytes, with a special token for each tag that the template writes."""

    def load(specials: list[str]) -> Tokenizer:
        characters = {character: byte for byte, character in bytes_to_unicode().items()}
        vocabulary = Vocabulary(models.BPE(characters, []))
        vocabulary.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        vocabulary.decoder = decoders.ByteLevel()
        vocabulary.add_special_tokens(specials)
        wrapped = PreTrainedTokenizerFast(
            tokenizer_object=vocabulary, bos_token="<bos>", eos_token=END
        )
        wrapped.save_pretrained(folder)
        return Tokenizer(folder, False, str(template))

    probe = TemplateProbe(load([]))
    turns = [probe.message(role, "Turn") for role in ("user", "assistant", "user")]
    text = probe.render(turns) + probe.render(probe.exchange(), list(map(definition, TOOLS)))
    # Not every family's end of turn looks like a tag.
    odd_ends = re.findall(r"Turn(\[[^\s<A-Z]+)\n", text)
    return load(sorted({*re.findall(r"<[^<>\s=\"\[\]]+>|\[/?[A-Z_]+\]", text), *odd_ends}))


class Trial:
    """The checks on one template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        assert tokenizer.end_token is not None
        self.tokenizer = tokenizer
        self.capabilities = TemplateCapabilities(tokenizer, end_tokens=[tokenizer.end_token])

    def reply(
        self, calls: list[Call], text: str = "", thought: str = "", choice: Any = "auto"
    ) -> Reply:
        """What the template writes for this turn, beyond the prompt and up to an end token."""
        probe, listed = self.capabilities, list(map(definition, TOOLS))
        said = probe.message("assistant", text) if text else {}
        said |= {probe.reasoning_key: thought} if thought else {}
        turns = probe.exchange(calls, said)[:2] if calls else [probe.message("user", ASKED), said]
        options = template_options(Reasoning(enabled=True), probe) if thought else {}
        prompt = probe.render(turns[:1], listed, add_generation_prompt=True, **options)
        whole = probe.render(turns, listed, **options)
        prompt, whole = (rendering.partition(ASKED)[2] for rendering in (prompt, whole))
        start = shared_start(prompt, whole)
        header = atoms(prompt)[-1]
        if start != prompt and header.strip() and whole.startswith(header, len(start)):
            # The prompt had instructions before its header.
            start += header
        tokens = self.tokenizer.encode(whole.removeprefix(start))
        generated = itertools.takewhile(lambda token: token not in probe.end_tokens, tokens)
        request = ChatPrompt([], tools=Tools(TOOLS, choice))
        text = self.tokenizer.decode(list(generated))
        markup = ChatTemplate(probe).markup(request, prompt)
        if markup.thinking and markup.thinking_open and markup.thinking.closer not in text:
            # The prompt opens reasoning, which the template leaves out of a past turn.
            text = markup.thinking.closer + text
        return Reply(text, markup)

    def renders(self) -> bool:
        """Some templates are written for llama.cpp's Jinja, and raise in transformers'."""
        probe, listed = self.capabilities, list(map(definition, TOOLS))
        has_calls = "tool_calls" in self.tokenizer.template_source
        return bool(probe.render(probe.exchange()[: 2 if has_calls else 1], listed))

    def writes_calls(self) -> bool:
        probe = self.capabilities
        return "Paulo" in probe.render(probe.exchange(CALLS[:1]), list(map(definition, TOOLS)))

    def misread_answer(self) -> str:
        """The first plain answer that is changed, or "" if none is."""
        return self._misreading([([], answer) for answer in ANSWERS])

    def misread_call(self) -> str:
        """The first reply with calls that is not read back, or "" if all are."""
        whole = self.reply(CALLS)
        for end in range(len(whole.text)):
            events = OutputParser(whole.markup).feed(whole.text[:end], True, truncated=True)
            if any(isinstance(event, Delta) and event.text.strip() for event in events):
                return f"{whole.text[:end]!r}, cut short"
        return self._misreading(
            [(CALLS[:1], ""), (CALLS[1:], ""), (CALLS, ""), (CALLS[:1], SPOKEN)]
        )

    def _misreading(self, turns: list[tuple[list[Call], str]]) -> str:
        for (calls, text), thought in itertools.product(turns, ("", THOUGHT)):
            reply = self.reply(calls, text, thought)
            written = [name in reply.text for name, _ in calls] + [text in reply.text]
            if len(calls) + bool(text) > 1 and (not all(written) or is_reasoning(reply, text)):
                # This family makes one call at a time, or says nothing beside it.
                continue
            if thought not in reply.text:
                # It writes no past reasoning.
                continue
            length = len(reply.text)
            splits = [[], range(length), random.Random(0).sample(range(length), length // 4)]
            if any(parse(reply, sorted(cuts)) != (thought, text, calls) for cuts in splits):
                return repr(reply.text)
        return ""

    def grammar_refusal(self) -> str:
        """Where the grammar of a required call refuses the template's own, or "" if it does not."""
        reply = self.reply(CALLS, choice="required")
        if self.capabilities.format.single:
            reply = self.reply(CALLS[:1], choice="required")
        ends = self.capabilities.end_tokens
        matcher = GrammarCompiler(self.tokenizer, self.capabilities).make(
            reply.markup, None, None, ends
        )
        assert matcher

        def allows(token: int) -> bool:
            return matcher.mask is None or bool(matcher.mask[token // 8] >> token % 8 & 1)

        tokens = [*self.tokenizer.encode(reply.text.rstrip()), min(ends)]
        for count, token in enumerate(tokens, start=1):
            # A marker may also be spelled in bytes.
            for piece in [token] if allows(token) else self.tokenizer.piece(token):
                if not allows(piece):
                    return repr(self.tokenizer.decode(tokens[:count])[-50:])
                matcher.accept(piece)
        return ""


def is_reasoning(reply: Reply, text: str) -> bool:
    """Whether the template wrote this text as reasoning, as gpt-oss's does beside a call."""
    thinking = reply.markup.thinking
    return bool(text and thinking and thinking.opener + text + thinking.closer in reply.text)


def parse(reply: Reply, cuts: list[int]) -> tuple[str, str, list[Call]]:
    """A reply's reasoning, text and calls, when it arrives in pieces that end at `cuts`."""
    parser, thought, text, calls = OutputParser(reply.markup), "", "", []
    pieces = [reply.text[start:end] for start, end in itertools.pairwise([0, *cuts, None])]
    events = [event for piece in pieces for event in parser.feed(piece)]
    for event in events + parser.feed("", final=True):
        if isinstance(event, Delta):
            text += event.text
        elif isinstance(event, ReasoningDelta):
            thought += event.text
        elif isinstance(event, CallStarted):
            calls.append([event.name, ""])
        elif isinstance(event, CallDelta):
            calls[-1][1] += event.text
    return thought, text.strip(), [(name, json.loads(arguments)) for name, arguments in calls]


def main(folder: Path) -> None:
    names = {id(format): name for name, format in FORMATS.items()}
    counts: Counter[str] = Counter()
    for template in sorted(folder.glob("*.jinja")):
        with tempfile.TemporaryDirectory() as scratch:
            trial = Trial(tokenizer_for(template, Path(scratch)))
        counts["templates"] += 1
        if not trial.renders():
            print(f"{template.stem}: does not render")
            continue
        changed = trial.misread_answer()
        counts["render"] += 1
        counts["keep plain answers"] += not changed
        if changed:
            print(f"{template.stem}: ANSWER CHANGED {changed}")
        if not trial.writes_calls():
            print(f"{template.stem}: writes no calls")
            continue
        format = trial.capabilities.format
        kind = names.get(id(format), "derived")
        misreading = trial.misread_call()
        refusal = "" if misreading else trial.grammar_refusal()
        counts["write calls"] += 1
        counts["are read back"] += not misreading
        counts["also fit the grammar"] += not misreading and not refusal
        verdict = f"MISREAD {misreading}" if misreading else "read back"
        print(
            f"{template.stem}: {kind}, {verdict}"
            + f"; the grammar stops at {refusal}" * bool(refusal)
        )
    print(", ".join(f"{count} {what}" for what, count in counts.items()))


if __name__ == "__main__":
    if len(sys.argv) != 2 or not any(Path(sys.argv[1]).glob("*.jinja")):
        sys.exit("usage: tool_formats.py FOLDER, a folder of .jinja files")
    main(Path(sys.argv[1]))
