"""Tells whether ranks that read their own copies of a model have the same one, without reading all of it."""

import json

import xxhash

from baton.models.folder import open_model
from baton.models.source import ModelSource

_SAMPLES, _SAMPLE_BYTES = 256, 1024  # of each file


def describe_model(source: ModelSource) -> dict[str, str]:
    folder = open_model(source)
    if folder.on_hub:
        return {"the model's commit": folder.path.name}
    digest = xxhash.xxh3_64(json.dumps(folder.read_json("config.json"), sort_keys=True).encode())
    names = folder.gguf.files if folder.gguf else [file.name for file in folder.weight_files(spare="^$")[0]]
    for name in names:
        size = (folder.path / name).stat().st_size
        with (folder.path / name).open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return {"the digest of the model's files": digest.hexdigest()}
