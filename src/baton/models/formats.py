"""Opens a model's weights with the reader for their format."""

from baton.models.config import ModelConfig
from baton.models.folder import ModelFolder
from baton.models.safetensors_formats import open_safetensors
from baton.models.tensors import Tensors


def open_tensors(folder: ModelFolder, config: ModelConfig) -> Tensors:
    return open_safetensors(folder, config)
