"""Finds out how a model writes its tool calls and its reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from steadylm.config.settings import Settings
from steadylm.text.tool_parsers.formats import TOOL_PARSERS, ToolCall, detect_tool_format
from steadylm.text.tool_parsers.parsers import END_THINK, THINK, detect_reasoning

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


@dataclass(frozen=True)
class OutputFormat:
    tool_format: str = "hermes"
    has_reasoning: bool = False
    notices: tuple[str, ...] = ()
    """What the operator should be told at the start."""

    @property
    def reasoning_markers(self) -> tuple[str, str]:
        return THINK, END_THINK

    def write_calls(self, calls: Sequence[ToolCall]) -> str:
        return TOOL_PARSERS[self.tool_format].write(calls)

    def to_json(self) -> str:
        """For `ServerInfo.output_format`."""
        return ""


def detect_output_format(tokenizer: "PreTrainedTokenizerFast", settings: Settings) -> OutputFormat:
    template = tokenizer.chat_template or ""
    source = "\n".join(template.values()) if isinstance(template, dict) else template
    return OutputFormat(
        detect_tool_format(source) if settings.tool_parser == "auto" else settings.tool_parser,
        detect_reasoning(source) if settings.reasoning_parser == "auto" else settings.reasoning_parser == "think",
    )
