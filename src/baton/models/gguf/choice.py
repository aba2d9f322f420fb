"""Chooses one model among the GGUF files of a folder or a repository."""

import re
from collections.abc import Iterable

from baton.core.errors import StartupError

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
# Image encoders and calibration data, which are published beside models, and macOS's "._" files.
_NOT_A_MODEL = re.compile(r"mmproj|(^|[-._/])imatrix\.gguf$|(^|/)\.", re.IGNORECASE)


def parts_of(file: str) -> list[str]:
    """Lists all the files of a split model, given any one of them."""
    if not (match := _PART.search(file)):
        return [file]
    count = max(1, int(match[1]))
    return [f"{file[: match.start()]}-{part:05}-of-{match[1]}.gguf" for part in range(1, count + 1)]


def models_among(files: Iterable[str]) -> list[str]:
    """Lists the models among these files, each by its first file."""
    return sorted({parts_of(file)[0] for file in files if file.endswith(".gguf") and not _NOT_A_MODEL.search(file)})


def choose(place: str, files: list[str], wanted: str) -> str:
    """Returns the chosen model's file. `wanted` is a file, a type such as Q4_0, or ""."""
    if wanted in files:
        return wanted
    if not (models := models_among(files)):
        raise StartupError(f"{place} has no GGUF file, so {wanted} cannot be chosen from it")
    matches = _of_type(models, wanted) if wanted else models
    if len(matches) == 1:
        return matches[0]
    fault = f"{len(matches) or 'no'} GGUF models" + (f" that match {wanted}" if wanted else "")
    raise StartupError(
        f"{place} has {fault}; choose with {place}:TYPE or {place.rstrip('/')}/FILE from {', '.join(matches or models)}"
    )


def _of_type(models: list[str], wanted: str) -> list[str]:
    """F16 is not BF16, and Q4_K is not Q4_K_M. A name that ends with the type beats one that has it further in."""
    word = rf"(^|[-._/]){re.escape(wanted)}"
    for ending in (r"\.gguf$", "[-./]"):
        matches = [model for model in models if re.search(word + ending, _PART.sub(".gguf", model), re.IGNORECASE)]
        if matches:
            return matches
    return []
