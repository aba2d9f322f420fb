"""Compares Baton with the library that wrote a checkpoint: python -m tests.models.ready_made.compare FOLDER..."""

import json
import sys
from pathlib import Path

from safetensors import safe_open

from baton.kernels.quantized import Quantized
from baton.models.config import read_config
from baton.models.folder import open_model
from baton.models.formats import open_tensors
from baton.models.source import ModelSource
from tests.kernels.backends import backend
from tests.models.forward import Model
from tests.models.ready_made.write import hash_of


class Expected:
    """What the library says of the checkpoint in a folder."""

    def __init__(self, folder):
        with safe_open(folder / "expected.safetensors", "pt") as file:
            self.tokens, self.logits = file.get_tensor("tokens").tolist(), file.get_tensor("logits").clone()
            self.writer = file.metadata()["writer"]
            self.hashes = set(json.loads(file.metadata()["hashes"]).values())  # by name in memory, not as saved


def opened(folder):
    files = open_model(ModelSource(str(folder)))
    return open_tensors(files, read_config(files))


def hashes(tensors):
    """Of every quantized weight. The libraries round theirs to the type of the scales."""
    found = set()
    for name in filter(tensors.packing, tensors.names):
        weight = tensors.read(name)
        weight = (weight.dense() if isinstance(weight, Quantized) else weight).to(tensors.dtype(name))
        found |= set(map(hash_of, weight.chunk(2 if "gate_up_proj" in name else 1)))  # GPTQModel has it as two
    return found


def report(folder):
    expected = Expected(folder)
    alike = hashes(opened(folder)) & expected.hashes
    logits = Model(folder, backend("reference"), max_model_len=len(expected.tokens)).logits(expected.tokens)
    ours, theirs = logits.log_softmax(1), expected.logits.log_softmax(1)
    return (
        f"{folder.name} ({expected.writer}): {len(alike)} of {len(expected.hashes)} weights identical; "
        f"logits within {(logits - expected.logits).abs().max():.2g} (largest {expected.logits.abs().max():.3g}), "
        f"KL {(theirs.exp() * (theirs - ours)).sum(1).mean():.1e}, "
        f"same top token at {(ours.argmax(1) == theirs.argmax(1)).sum()} of {len(ours)}"
    )


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(report(Path(name)), flush=True)
