"""Opens a folder of safetensors files."""

from baton.core.errors import StartupError
from baton.models.checkpoint import Checkpoint
from baton.models.config import ModelConfig
from baton.models.folder import ModelFolder
from baton.models.quantized_checkpoint import QuantizedCheckpoint
from baton.models.renaming import Renamed
from baton.models.tensors import Tensors


def open_safetensors(folder: ModelFolder, config: ModelConfig) -> Tensors:
    checkpoint = Checkpoint(*folder.weight_files(config.naming.spare))
    if config.quantization:
        return Renamed(QuantizedCheckpoint(checkpoint, config.quantization, config.naming), config.naming)
    if packed := [name for name in checkpoint.names if name.endswith((".qweight", ".weight_packed"))]:
        raise StartupError(
            f"{min(packed)} is quantized, but config.json has no quantization_config, "
            "and there is no quantize_config.json"
        )
    return checkpoint
