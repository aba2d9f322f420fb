"""Reads LoRA adapters that PEFT has saved, and refuses by name whatever Baton would get wrong. Needs no torch."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from baton.core.adapters import AdapterRef
from baton.core.errors import StartupError
from baton.models.config import ModelConfig
from baton.models.peft.base_model import check_base_model
from baton.models.peft.files import AdapterFolder, TensorFile
from baton.models.peft.lora_modules import LoraMatrices, find_lora_modules
from baton.models.peft.options import read_options

MAX_RANK = 512
_LONGEST_REFUSAL = 1000  # characters, since a refusal may quote the files


@dataclass(frozen=True)
class AdapterFiles:
    ref: AdapterRef
    rank: int  # the largest rank of any module
    contents: Sequence[tuple[LoraMatrices, bytearray, bytearray]] = ()  # each module with its A and B, if kept


def open_adapter(
    source: str,
    model: ModelConfig,
    revision: str = "",
    within: Path | None = None,
    *,
    base: str = "",
    max_rank: int = MAX_RANK,
    keep: bool = False,
) -> AdapterFiles:
    """Reads and checks a whole adapter, which blocks. With `keep`, the result holds the tensors' bytes.

    `source` is a folder or a Hugging Face id. With `within`, it is a folder in that one, absolute or relative to it.
    `base` is the served model as --model gives it, to be compared with the one that the adapter names.
    """
    try:
        folder = AdapterFolder(source, revision, within)
        options = read_options(folder.read_config())
        check_base_model(source, options.base, base)
        with folder.open_tensors() as stream:
            tensors = TensorFile(stream)
            modules = find_lora_modules(tensors.entries, options, model)
            rank = max(module.rank for module in modules)
            _check_rank(rank, max_rank)
            digest = hashlib.sha256()
            contents = []
            for module in modules:
                a = tensors.read(module.a)
                b = tensors.read(module.b)
                for piece in (module.description.encode(), a, b):
                    digest.update(piece)
                if keep:
                    contents.append((module, a, b))
    except (StartupError, OSError) as error:
        raise StartupError(_one_line(f"the adapter {source[:300]} cannot be served: {error}")) from error
    return AdapterFiles(AdapterRef(digest.hexdigest(), folder.source, folder.revision), rank, contents)


def _check_rank(rank: int, max_rank: int) -> None:
    if rank > MAX_RANK:
        raise StartupError(f"its rank is {rank}, and the limit is {MAX_RANK}")
    if rank > max_rank:
        raise StartupError(f"its rank is {rank}, and --max-lora-rank is {max_rank}; raise that")


def _one_line(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:_LONGEST_REFUSAL])
