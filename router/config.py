"""A router's settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from baton.core.placement import Split
from baton.models.source import ModelSource


@dataclass(frozen=True)
class RouterConfig(ModelSource):
    """Fields are named for their flags."""

    split: Split = Split.AUTO
    served_model_name: Sequence[str] = ()
    enable_prefix_caching: bool = True
    chat_template: str | None = None  # a file, or the template itself
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    generation_config: str = "auto"
    override_generation_config: Mapping[str, Any] = field(default_factory=dict)
