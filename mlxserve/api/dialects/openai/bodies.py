"""OpenAI's request bodies, and their translation to the neutral Request."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from mlxserve.api.dialects.logits import LogitsFields
from mlxserve.api.dialects.openai.messages import CHAT_HISTORY, ChatMessage
from mlxserve.api.dialects.openai.replies import ReplyOptions
from mlxserve.api.dialects.openai.tools import (
    ChatTool,
    ChatToolChoice,
    Choices,
    ResponseFormat,
    StructuredOutputs,
    neutral_tools,
    only_one,
)
from mlxserve.api.dialects.openai.unsupported import refuse_unsupported
from mlxserve.api.dialects.options import (
    Choice,
    Count,
    Factor,
    Limit,
    Penalty,
    Probability,
    Schema,
    Temperature,
    Texts,
    TokenId,
    TopLogprobs,
    given,
    num_alternatives,
    require_messages,
    stop_strings,
    texts_or_tokens,
    unsupported,
)
from mlxserve.protocol.errors import field_error
from mlxserve.protocol.request import (
    NO_LIMIT,
    ChatPrompt,
    Constraint,
    Effort,
    Prompt,
    PromptScoring,
    Reasoning,
    Request,
    Sampling,
    TextPrompt,
    TokenPrompt,
)

_Bias = Annotated[float, Meta(ge=-100, le=100)]
_BAN = -100.0
# Past the end of any prompt, so that its tokens are listed and none is scored.
_NO_POSITION = 2**31


class StreamOptions(Struct):
    """The `stream_options` field."""

    include_usage: bool | None = None


class OpenAIBody(LogitsFields, kw_only=True):
    """The fields that chat and text completions share, with vLLM's and llama-server's extras."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Count | None = None
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    n_predict: Limit | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: Limit | None = None
    min_p: Probability | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Factor | None = None
    repeat_penalty: Factor | None = None
    # llama-server also takes pairs, in which false is a ban.
    logit_bias: dict[str, _Bias] | list[tuple[TokenId | str, _Bias | bool]] | None = None
    seed: Annotated[int, Meta(ge=-(2**63))] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[TokenId] | None = None
    include_stop_str_in_output: bool | None = None
    min_tokens: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    cache_prompt: bool | None = None
    return_progress: bool | None = None
    echo: bool | None = None
    prompt_logprobs: TopLogprobs | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    json_schema: Schema | None = None
    grammar: str | None = None

    def reply_options(self) -> ReplyOptions:
        with_usage = bool(self.stream_options and self.stream_options.include_usage)
        return ReplyOptions(with_usage, bool(self.echo), self.prompt_logprobs)

    def request_for(self, prompts: list[Prompt], logprobs: int | None) -> Request:
        """Make the request for these prompts, with the options that all such bodies share."""
        refuse_unsupported(self)
        sampling = {name: getattr(self, name) for name in Sampling.__struct_fields__}
        sampling["repetition_penalty"] = self.repetition_penalty or self.repeat_penalty
        if self.seed is not None and self.seed >= 2**64:
            raise field_error("seed", "must fit in 64 bits")
        return Request(
            prompts=prompts,
            n=self.n or 1,
            sampling=given(**sampling),
            logit_bias=self._logit_bias(),
            logits_options=self.logits_options(),
            seed=self.seed,
            max_tokens=self._token_limit(),
            stop=stop_strings(self.stop),
            stop_tokens=self.stop_token_ids or [],
            keeps_stop=bool(self.include_stop_str_in_output),
            min_tokens=self.min_tokens,
            ignore_eos=bool(self.ignore_eos),
            logprobs=logprobs,
            constraint=self._constraint(),
            # lm-eval drops an echo's last token, so the reply must list one, even an end token.
            lists_tokens=bool(self.echo) and logprobs is not None,
            prompt_scoring=self._prompt_scoring(logprobs),
            cache_salt=self.cache_salt,
            reads_cache=self.cache_prompt is not False,
        )

    def _logit_bias(self) -> dict[int, float]:
        listed = self.logit_bias or {}
        pairs = listed.items() if isinstance(listed, dict) else listed
        biases = {}
        for key, bias in pairs:
            biases[_token_id(str(key))] = _BAN if bias is False else float(bias)
        return biases

    def _prompt_scoring(self, logprobs: int | None) -> PromptScoring | None:
        if self.prompt_logprobs is not None and self.stream:
            raise unsupported("prompt_logprobs", " in a stream")
        if self.echo and logprobs is not None:
            return PromptScoring(max(logprobs, self.prompt_logprobs or 0))
        if self.prompt_logprobs is not None:
            return PromptScoring(self.prompt_logprobs)
        if self.echo:
            return PromptScoring(start=_NO_POSITION)
        return None

    def _constraint(self) -> Constraint | None:
        """Return the structured output that is asked for, in whichever server's field."""
        found = []
        if self.response_format and (constraint := self.response_format.neutral()):
            found.append(constraint)
        if self.structured_outputs:
            found += self.structured_outputs.neutral("structured_outputs.")
        guided = StructuredOutputs(
            json=self.guided_json,
            regex=self.guided_regex,
            choice=self.guided_choice,
            grammar=self.guided_grammar,
        )
        found += guided.neutral("guided_")
        if self.json_schema:
            found.append(Constraint("json_schema", "json", self.json_schema))
        if self.grammar:
            found.append(Constraint("grammar", "grammar", self.grammar))
        return only_one(found)

    def _token_limit(self) -> int | None:
        """Return the limit on new tokens, under whichever of its three names."""
        if self.n_predict is not None:
            name, limit = "n_predict", self.n_predict
        elif self.max_completion_tokens is not None:
            name, limit = "max_completion_tokens", self.max_completion_tokens
        elif self.max_tokens is not None:
            name, limit = "max_tokens", self.max_tokens
        else:
            return None
        scores_prompt = self.echo or self.prompt_logprobs is not None
        # Some clients mean "no limit" by 0. An error tells them more than an empty reply would.
        if limit == 0 and name != "n_predict" and not scores_prompt:
            raise field_error(name, "must be at least 1")
        return NO_LIMIT if limit == -1 else limit


def _token_id(key: str) -> int:
    if not key.isdecimal() or len(key) > 9:
        raise field_error("logit_bias", f"takes token ids as keys, not {key!r}")
    return int(key)


class ChatBody(OpenAIBody, kw_only=True):
    """The body of /v1/chat/completions."""

    history: ClassVar = CHAT_HISTORY

    messages: list[ChatMessage]
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[ChatTool] | None = None
    tool_choice: Choice | ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    # mlx-vlm's and Qwen's name, then vLLM's.
    thinking_budget: Limit | None = None
    thinking_token_budget: Limit | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def _prompt(self) -> ChatPrompt:
        require_messages(self.messages)
        messages = [
            message.neutral(f"messages[{index}]") for index, message in enumerate(self.messages)
        ]
        continues = bool(self.continue_final_message)
        if continues and (messages[-1].role != "assistant" or messages[-1].calls):
            cause = "needs the last message to be the assistant's text"
            raise field_error("continue_final_message", cause)
        variables = self.chat_template_kwargs or {}
        if self.add_generation_prompt is False and not continues:
            variables = {"add_generation_prompt": False} | variables
        tools = neutral_tools(self.tools, self.tool_choice, self.parallel_tool_calls)
        reasoning = Reasoning(self.enable_thinking, self.reasoning_effort, self._thinking_budget())
        return ChatPrompt(messages, variables, tools, reasoning, continues)

    def _thinking_budget(self) -> int | None:
        for budget in (self.thinking_budget, self.thinking_token_budget):
            if budget not in (None, -1):
                return budget
        return None

    def request(self) -> Request:
        if self.echo:
            raise unsupported("echo", " here: use /v1/completions, or `prompt_logprobs`")
        if self.top_logprobs and not self.logprobs:
            raise field_error("top_logprobs", "needs `logprobs` to be true")
        return self.request_for(
            [self._prompt()], num_alternatives(self.logprobs, self.top_logprobs)
        )


class CompletionBody(OpenAIBody, kw_only=True):
    """The body of /v1/completions."""

    prompt: Texts
    suffix: str | None = None
    logprobs: TopLogprobs | None = None
    tools: list[Any] | None = None

    def request(self) -> Request:
        if self.tools:
            raise unsupported("tools", " here: use /v1/chat/completions")
        if self.echo and self.suffix:
            raise unsupported("echo", " with `suffix`")
        return self.request_for(self._prompts(), self.logprobs)

    def _prompts(self) -> list[Prompt]:
        items = texts_or_tokens(self.prompt, "prompt")
        if self.suffix and not all(isinstance(item, str) for item in items):
            raise field_error("suffix", "needs `prompt` to be text")
        return [
            TextPrompt(item, self.suffix) if isinstance(item, str) else TokenPrompt(item)
            for item in items
        ]
