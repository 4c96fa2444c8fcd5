"""Small chat templates, one for each way of writing tool calls that trl has no template for."""

import re

_CHAT = """{% if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.role == "assistant" %}SPEECH{% else %}{{ m.content }}{% endif %}\
{% if m.tool_calls %}OPEN{% for call in m.tool_calls %}\
{% set name, arguments = call.function.name, call.function.arguments %}\
CALL{% if not loop.last %}BETWEEN{% endif %}{% endfor %}CLOSE{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
_SPEECH = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_SPEECH += "{{ m.content }}"
_JSON = '{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}'
_VALUE = "{{ value if value is string else value | tojson }}"
_NESTED = """{% macro tags(value) %}{% if value is mapping %}{% for key, item in value.items() %}\
]<]ns[>[<{{ key }}>{{ tags(item) }}]<]ns[>[</{{ key }}>{% endfor %}\
{% elif value is iterable and value is not string %}{% for item in value %}\
]<]ns[>[<item>{{ tags(item) }}]<]ns[>[</item>{% endfor %}{% else %}VALUE{% endif %}\
{% endmacro %}""".replace("VALUE", _VALUE)


def chat(call, opener="", closer="", between="", speech=_SPEECH):
    """A ChatML template that writes each call so, between an opener and a closer."""
    parts = {"SPEECH": speech, "BETWEEN": between, "OPEN": opener, "CLOSE": closer, "CALL": call}
    head, *rest = re.split(f"({'|'.join(parts)})", _CHAT)
    return head + "".join(parts.get(piece, piece).replace("\\n", "{{ '\\n' }}") for piece in rest)


def _pairs(pair, between=""):
    separator = "{% if not loop.last %}" + between + "{% endif %}"
    return "{% for key, value in arguments.items() %}" + pair + separator + "{% endfor %}"


OWN = {
    # As Nemotron Nano v2's and MiniMax M1's, whose calls alone are Llama's.
    "json-list": chat(_JSON, "<TOOLCALL>[", "]</TOOLCALL>", ", "),
    "json-lines": chat(_JSON + r"\n", r"<tool_calls>\n", "</tool_calls>"),
    # As Apertus's.
    "name-as-key": chat(
        '{"{{ name }}": {{ arguments | tojson }}}', "<|prefix|>[", "]<|suffix|>", ", "
    ),
    # As Cohere's.
    "numbered": chat(
        '{"tool_call_id": "{{ loop.index0 }}", "tool_name": "{{ name }}", '
        '"parameters": {{ arguments | tojson }}}',
        r"<|START_ACTION|>[\n",
        r"\n]<|END_ACTION|>",
        r",\n",
        "{% if m.reasoning_content %}<|plan|>{{ m.reasoning_content }}<|/plan|>{% endif %}"
        "{% if m.content %}<|text|>{{ m.content }}<|/text|>{% endif %}",
    ),
    # As Kimi K2's, which never writes a tool's name.
    "name-in-id": chat(
        "<|call|>{{ call.id }}<|arguments|>{{ arguments | tojson }}<|/call|>", "<|s|>", "<|/s|>"
    ),
    # As Seed-OSS's, whose inner tags are Qwen's.
    "tags": chat(
        r"<seed:tool_call>\n<function={{ name }}>\n"
        + _pairs(r"<parameter={{ key }}>" + _VALUE + r"</parameter>\n")
        + r"</function>\n</seed:tool_call>",
        between=r"\n",
    ),
    # As MiniMax M3's.
    "nested": _NESTED
    + chat(
        r']<]ns[>[<invoke name="{{ name }}">{{ tags(arguments) }}]<]ns[>[</invoke>\n',
        r"]<]ns[>[<tool_call>\n",
        "]<]ns[>[</tool_call>",
        speech="{% if m.reasoning_content %}<mm:think>{{ m.reasoning_content }}{% endif %}"
        "</mm:think>{{ m.content }}",
    ),
    # As MiniCPM5's.
    "cdata": chat(
        '<function name="{{ name }}">'
        + _pairs(
            '<param name="{{ key }}">{% if value is string and "<" in value %}'
            "<![CDATA[{{ value }}]]>{% else %}" + _VALUE + "{% endif %}</param>"
        )
        + "</function>",
        between=r"\n",
    ),
    # As FunctionGemma's.
    "raw-quotes": chat(
        "<start_function_call>call:{{ name }}{{ '{' }}"
        + _pairs(
            "{{ key }}:{% if value is string %}<escape>{{ value }}<escape>"
            "{% else %}{{ value | tojson }}{% endif %}",
            ",",
        )
        + "}<end_function_call>"
    ),
    # As Kimi K3's, in which three tokens make up every tag.
    "three-tokens": chat(
        '<|open|>call tool="{{ name }}" index="{{ loop.index }}"<|sep|>'
        + _pairs(
            '<|open|>argument key="{{ key }}" type="{{ "string" if value is string else "json" }}"'
            "<|sep|>" + _VALUE + "<|close|>argument<|sep|>"
        )
        + "<|close|>call<|sep|>",
        "<|open|>tools<|sep|>",
        "<|close|>tools<|sep|>",
        speech="<|open|>think<|sep|>{{ m.reasoning_content }}<|close|>think<|sep|>"
        "<|open|>response<|sep|>{{ m.content }}<|close|>response<|sep|>",
    ),
    # As Llama 4's, which has no marker.
    "bare-python": chat(
        "{{ name }}(" + _pairs("{{ key }}={{ value | tojson }}", ", ") + ")", "[", "]", ", "
    ),
}
