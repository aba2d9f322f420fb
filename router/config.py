"""A router's settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from baton.core.placement import Split
from baton.core.request import MAX_TOP_LOGPROBS
from baton.models.source import ModelSource
from baton.rpc.config import ClusterConfig, WorkerConfig
from baton.rpc.keys import KeysConfig


@dataclass(frozen=True)
class FleetConfig(ClusterConfig):
    """Fields are named for their flags. Times are in seconds."""

    split: Split = Split.AUTO
    peer_timeout: float = WorkerConfig.peer_timeout
    failover_timeout: float = 60
    resolve_interval: float = 5
    max_queue_time: float = 60  # 0 for no limit
    max_requests: int = 8192


@dataclass(frozen=True)
class AccessConfig(KeysConfig):
    """Fields are named for their flags."""

    limits_storage: str | None = field(default=None, repr=False)  # a Redis URL, which may hold a password
    audit_log: Path | None = None
    host: str = "127.0.0.1"
    ssl_cert_reqs: int = 0


@dataclass(frozen=True)
class LoraModule:
    name: str
    path: str  # a folder, or a Hugging Face id
    revision: str = ""


@dataclass(frozen=True)
class RouterConfig(ModelSource):
    """Fields are named for their flags."""

    served_model_name: Sequence[str] = ()
    enable_prefix_caching: bool = True
    chat_template: str | None = None  # a file, or the template itself
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    generation_config: str = "auto"
    override_generation_config: Mapping[str, Any] = field(default_factory=dict)
    seed: int | None = None
    max_logprobs: int = MAX_TOP_LOGPROBS
    lora_modules: Sequence[LoraModule] = ()
    lora_folder: Path | None = None
    max_lora_rank: int | None = None  # known only to a command that starts the workers too
