"""Opens a model's weights with the reader for their format."""

from baton.models.config import ModelConfig
from baton.models.folder import ModelFolder
from baton.models.gguf.tensors import GgufTensors
from baton.models.safetensors_formats import open_safetensors
from baton.models.tensors import Tensors


def open_tensors(folder: ModelFolder, config: ModelConfig) -> Tensors:
    if folder.gguf:
        folder.fetch_gguf()
        return GgufTensors(folder.gguf, folder.path, config)
    return open_safetensors(folder, config)
