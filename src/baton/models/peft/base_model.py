"""Compares the name of the model that an adapter was trained on with that of the one that is served.

Shapes cannot tell a model from its instruction-tuned sibling. The hub's names can, though a folder's cannot.
"""

import logging
import re

from baton.core.errors import StartupError
from baton.models.folder import hub_id

log = logging.getLogger(__name__)

# From one of these words on, a model's name says how it is stored rather than which model it is.
_PACKAGING = re.compile(
    r"gguf|awq|gptq|gptqmodel|autoround|bnb|unsloth|quantized|quant|qat|hf|safetensors|sharded|imatrix|i1"
    r"|(int|fp|bf|nf|f|i?q)\d+|\d+bits?|w\d+(a\d+)?(g\d+)?"
)


def check_base_model(adapter: str, trained_on: str, served: str) -> None:
    if not trained_on or not served or trained_on == served:
        return
    repository = hub_id(served)
    owners = {word for name in (trained_on, repository) for word in _words(name.rpartition("/")[0])} | {"meta"}
    if _identifying_words(trained_on) - owners == _identifying_words(repository or served) - owners:
        return
    # A relative path looks like a hub id too, but seldom has the digits of a size or a version.
    if repository and re.fullmatch(r"(\w[\w.-]*/)?(?=.*\d)\w[\w.-]*", trained_on[:200]):
        raise StartupError(
            f"it was trained on {trained_on[:200]}, and the model is {repository}; serve the former, "
            "or if you mean to mix them, set base_model_name_or_path to null in its adapter_config.json"
        )
    log.warning("the adapter %r was trained on %r; make sure that %r is that model", adapter, trained_on[:200], served)


def _identifying_words(name: str) -> set[str]:
    words = _words(name.rstrip("/").rpartition("/")[2])
    packaging = (index for index, word in enumerate(words) if index and _PACKAGING.fullmatch(word))
    return set(words[: next(packaging, None)])


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z\d]+(?:\.\d[a-z\d]*)*", text.lower())
