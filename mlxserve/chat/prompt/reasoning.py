"""Turns a request's reasoning options into template variables and a thinking budget."""

from typing import Any, get_args

from mlxserve.chat.prompt.capabilities import TemplateCapabilities
from mlxserve.protocol.request import Effort, Reasoning

_LEVELS: tuple[Effort, ...] = get_args(Effort)
# The token budgets of the lower efforts, for a template with no `reasoning_effort`.
_BUDGETS: dict[Effort | None, int] = {"minimal": 256, "low": 1024, "medium": 8192}


def template_options(reasoning: Reasoning, capabilities: TemplateCapabilities) -> dict[str, Any]:
    """Set `enable_thinking`, and the nearest `reasoning_effort` that the template knows."""
    enabled = _is_enabled(reasoning)
    if enabled is None:
        return {}
    options: dict[str, Any] = {"enable_thinking": enabled, capabilities.reasoning_switch: enabled}
    levels = list(capabilities.efforts)
    wanted = reasoning.effort
    if not enabled:
        wanted = "none"
    elif "none" in levels:
        levels.remove("none")
        # Such a template may not reason at all unless it is given a level.
        wanted = wanted or "high"
    if wanted and levels:
        rank = _LEVELS.index(wanted)
        nearest = min(reversed(levels), key=lambda level: abs(_LEVELS.index(level) - rank))
        options["reasoning_effort"] = capabilities.efforts[nearest]
    return options


def budget(reasoning: Reasoning, capabilities: TemplateCapabilities) -> int | None:
    """The most tokens that the reasoning may take, or None for no limit."""
    if _is_enabled(reasoning) is False:
        # Some models think whatever their template says.
        return 0
    if reasoning.budget is not None or capabilities.efforts:
        return reasoning.budget
    return _BUDGETS.get(reasoning.effort)


def _is_enabled(reasoning: Reasoning) -> bool | None:
    """Whether the request wants reasoning, or None if it does not say."""
    if reasoning.enabled is False or reasoning.effort == "none" or reasoning.budget == 0:
        return False
    if reasoning.enabled or reasoning.effort or reasoning.budget:
        return True
    return None
