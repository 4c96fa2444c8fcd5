"""Tokenizers, start tokens and the context length, through the prompt builder."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

from mlxserve.chat.output.parser import OutputParser
from mlxserve.chat.prompt.builder import PromptBuilder
from mlxserve.models.checkpoint import inspect
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.events import Delta
from mlxserve.protocol.request import ChatPrompt, Message, TextPrompt
from mlxserve.settings.declared import Settings
from tests.support import checkpoints


def builder(folder, **settings):
    return PromptBuilder(inspect(folder, False), Settings(**settings))


@pytest.fixture
def folder(models, tmp_path):
    return checkpoints.copy(models / "llama", tmp_path / "model")


@pytest.fixture
def sentencepiece(folder):
    """As Llama 2's and Mistral's: a start token, a mark for a space, and bytes to fall back on."""
    names = ["<s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {name: token for token, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", chat_template="<s>{{ messages[0].content }}"
    ).save_pretrained(folder)
    return builder(folder)


def test_sentencepiece_pieces_keep_their_spaces_and_bytes(sentencepiece):
    tokenizer = sentencepiece.tokenizer
    pieces = [tokenizer.piece(token) for token in tokenizer.encode("a ď日本🙂 a")]
    assert b"".join(pieces).decode() == " a ď日本🙂 a"
    assert tokenizer.adds_leading_space


@pytest.mark.parametrize(
    "prompt", [TextPrompt("a"), TextPrompt("<s>a"), ChatPrompt([Message("user", ["a"])])]
)
def test_a_prompt_has_exactly_one_start_token(sentencepiece, prompt):
    assert sentencepiece.prepare(prompt, {}).tokens == [0, 3]


def test_an_id_in_the_padding_of_the_output_layer_adds_no_text(sentencepiece):
    assert sentencepiece.tokenizer.piece(262) == b""


def test_a_template_that_knows_the_developer_role_gets_it(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].role == 'developer' }}")
    assert builder(folder).render(ChatPrompt([Message("developer", [""])]))[0] == "True"


def test_a_model_with_no_template_names_the_way_out(folder):
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(ServeError, match="/v1/completions"):
        builder(folder).prepare(ChatPrompt([Message("user", ["Hi"])]), {})


def test_the_context_setting_only_lowers_the_checkpoints(models):
    assert builder(models / "reciter", context_length=999).context_length == 64
    with pytest.raises(ServeError, match=r"is 10 tokens.*--context-length"):
        builder(models / "reciter", context_length=10).prepare(TextPrompt("x" * 10), {})


HI = ChatPrompt([Message("user", ["Hi"])])
OTHER = "{% for m in messages %}<é>{{ m.content }}<|stop|>\n{% endfor %}"


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.jinja", OTHER.encode()),
        ("a.txt", OTHER.replace("\n", "\r\n").encode("utf-8-sig")),
        (
            "a.json",
            json.dumps({"chat_template": [{"name": "default", "template": OTHER}]}).encode(),
        ),
    ],
    ids=["plain", "from Windows", "a checkpoint's"],
)
def test_a_template_file_replaces_the_checkpoints(models, tmp_path, name, saved):
    (tmp_path / name).write_bytes(saved)
    replaced = builder(models / "llama", chat_template=str(tmp_path / name))
    assert replaced.render(HI)[0] == "<é>Hi<|stop|>\n"
    # The vocabulary has no token for this end of a turn.
    parser = OutputParser(replaced.prepare(HI, {}).markup)
    assert parser.feed("Yes<|stop|>No") == [Delta(0, "Yes")] and parser.satisfied


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (None, "cannot be read"),
        (b"", "no Jinja"),
        (b"{{ .Prompt }}", "no Jinja"),
        (OTHER.encode("utf-16"), "not UTF-8"),
        (b"{{ messages }}{% if %}", "not valid Jinja"),
    ],
)
def test_a_bad_template_file_is_named(models, tmp_path, saved, cause):
    if saved is not None:
        (tmp_path / "mine.jinja").write_bytes(saved)
    with pytest.raises(ServeError, match=f"mine.jinja.*{cause}"):
        builder(models / "llama", chat_template=str(tmp_path / "mine.jinja")).render(HI)


def test_the_templates_end_of_turn_ends_a_chat_but_not_a_completion(folder):
    checkpoints.write_json(folder / "config.json", eos_token_id=0)
    checkpoints.write_json(folder / "tokenizer_config.json", eos_token="<|im_start|>")
    tuned = builder(folder)
    end = tuned.tokenizer.find("<|im_end|>")
    assert end in tuned.prepare(HI, {}).end_tokens
    assert end not in tuned.prepare(TextPrompt("Hi"), {}).end_tokens
