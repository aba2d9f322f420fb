"""Opens a folder of safetensors files."""

from baton.models.checkpoint import Checkpoint
from baton.models.config import ModelConfig
from baton.models.folder import ModelFolder
from baton.models.tensors import Tensors


def open_safetensors(folder: ModelFolder, config: ModelConfig) -> Tensors:
    return Checkpoint(*folder.weight_files(config.naming.spare))
