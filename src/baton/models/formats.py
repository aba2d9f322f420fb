"""Opens a model's weights with the reader for their format."""

from baton.core.errors import StartupError
from baton.models.checkpoint import Checkpoint
from baton.models.config import ModelConfig
from baton.models.folder import ModelFolder
from baton.models.gguf.tensors import GgufTensors
from baton.models.quantization.checkpoint import QuantizedCheckpoint
from baton.models.quantization.renaming import Renamed
from baton.models.tensors import Tensors


def open_tensors(folder: ModelFolder, config: ModelConfig) -> Tensors:
    if folder.gguf:
        folder.fetch_gguf()
        return GgufTensors(folder.gguf, folder.path, config)
    return open_safetensors(folder, config)


def open_safetensors(folder: ModelFolder, config: ModelConfig) -> Tensors:
    checkpoint = Checkpoint(*folder.weight_files(config.naming.spare))
    if config.quantization:
        return Renamed(QuantizedCheckpoint(checkpoint, config.quantization, config.naming), config.naming)
    packed = [name for name in checkpoint.names if name.endswith((".qweight", ".weight_packed"))]
    if packed:
        raise StartupError(
            f"{min(packed)} is quantized, but config.json has no quantization_config, "
            "and there is no quantize_config.json"
        )
    return checkpoint
