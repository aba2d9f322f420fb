"""How each library lays out the tensors of one quantized layer."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from baton.core.errors import StartupError
from baton.models.checkpoint import FLOATS, Checkpoint
from baton.models.quantization.schemes import Scheme

_WORDS = ("I32",)
_INDICES = ("I32", "I64")


class TensorLayout(ABC):
    """One layer's tensors. A "part" is the end of a tensor's name. Other methods assume that `check` has passed."""

    codes_part: str
    scales_part: str
    parts: tuple[str, ...]  # every tensor that the layer's values may depend on
    groups_part = ""  # the tensor that gives each input's group, if the format has one

    def __init__(self, checkpoint: Checkpoint, module: str, scheme: Scheme) -> None:
        self.module = module
        self.scheme = scheme
        self._checkpoint = checkpoint

    @abstractmethod
    def check(self, outputs: int, inputs: int) -> None: ...

    @abstractmethod
    def inputs(self) -> int: ...

    @abstractmethod
    def unpack(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns codes [outputs, inputs], and scales and zeros [outputs, groups]. Integers are uint8."""

    def groups(self) -> Tensor | None:
        """Returns each input's group, if the checkpoint lists them."""
        if not self._has(self.groups_part):
            return None
        groups = self._read(self.groups_part).long()
        count = _tiles(self.inputs(), self.scheme.inputs)
        if (groups == -1).all():  # compressed-tensors leaves -1 in a layer that it did not reorder
            return None
        if groups.min() < 0 or groups.max() >= count:
            raise StartupError(f"{self.name(self.groups_part)} names groups outside 0 to {count - 1}; it is damaged")
        return groups

    def name(self, part: str) -> str:
        return f"{self.module}.{part}"

    def _has(self, part: str) -> bool:
        return self.name(part) in self._checkpoint.names

    def _shape(self, part: str) -> tuple[int, ...]:
        return self._checkpoint.shape(self.name(part))

    def _read(self, part: str) -> Tensor:
        return self._checkpoint.read(self.name(part))

    def _expect(self, part: str, types: tuple[str, ...], *shape: int) -> None:
        self._checkpoint.check(self.name(part), shape, types)

    def _words(self, codes: int) -> int:
        return _tiles(codes, 32 // self.scheme.bits)

    def _split(self, words: Tensor) -> Tensor:
        """Unpacks each row's 32-bit words into codes, from a word's lowest bits to its highest."""
        octets = words.flatten().view(torch.uint8).view(len(words), -1)
        return octets if self.scheme.bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(1)


class Awq(TensorLayout):
    """AutoAWQ's GEMM: a word holds eight outputs, the even ones first."""

    parts = ("qweight", "scales", "qzeros")
    codes_part = "qweight"
    scales_part = "scales"

    def check(self, outputs: int, inputs: int) -> None:
        groups = _tiles(inputs, self.scheme.inputs)
        self._expect("qweight", _WORDS, inputs, self._words(outputs))
        self._expect("scales", FLOATS, groups, outputs)
        self._expect("qzeros", _WORDS, groups, self._words(outputs))

    def inputs(self) -> int:
        return self._shape("qweight")[0]

    def unpack(self) -> tuple[Tensor, Tensor, Tensor]:
        scales = self._read("scales").T
        codes, zeros = (
            self._split(self._read(part)).unflatten(1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)[: len(scales)]
            for part in ("qweight", "qzeros")
        )
        return codes, scales, zeros


class GptqV2(TensorLayout):
    """A word of codes runs along the inputs, and one of zeros along the outputs."""

    parts = ("qweight", "scales", "qzeros", "g_idx")
    codes_part = "qweight"
    scales_part = "scales"
    groups_part = "g_idx"

    def check(self, outputs: int, inputs: int) -> None:
        groups = _tiles(inputs, self.scheme.inputs)
        self._expect("qweight", _WORDS, self._words(inputs), outputs)
        self._expect("scales", FLOATS, groups, outputs)
        self._expect("qzeros", _WORDS, groups, self._words(outputs))
        if self._has("g_idx") or self.scheme.act_order or inputs % (32 // self.scheme.bits):
            self._expect("g_idx", _INDICES, inputs)

    def inputs(self) -> int:
        return self._shape("g_idx")[0] if self._has("g_idx") else self._shape("qweight")[0] * 32 // self.scheme.bits

    def unpack(self) -> tuple[Tensor, Tensor, Tensor]:
        scales = self._read("scales").T
        middle = 2 ** (self.scheme.bits - 1)
        zeros = self._split(self._zero_words()).T[: len(scales)]
        if self.scheme.symmetric and len(others := zeros[zeros != middle]):
            raise StartupError(
                f"{self.name('qzeros')} gives a zero of {others[0]}, but sym implies {middle}; "
                "correct checkpoint_format (gptq or gptq_v2) or sym in the model's quantization settings"
            )
        return self._split(self._read("qweight").T)[:, : self.inputs()], scales, zeros

    def _zero_words(self) -> Tensor:
        return self._read("qzeros")


class Gptq(GptqV2):
    def _zero_words(self) -> Tensor:
        """Each zero is stored less one. GPTQModel subtracts from whole words, so a 0 has borrowed from the next."""
        return self._read("qzeros") + (0x11111111 if self.scheme.bits == 4 else 0x01010101)


class Plain(TensorLayout):
    """compressed-tensors' int8 and FP8, and vLLM's FP8: a signed byte for each weight."""

    parts: tuple[str, ...] = ("weight", "weight_scale", "weight_zero_point", "weight_g_idx")
    codes_part = "weight"
    scales_part = "weight_scale"
    groups_part = "weight_g_idx"

    def check(self, outputs: int, inputs: int) -> None:
        self._check_codes(outputs, inputs)
        self._expect_tiles(self.scales_part, FLOATS, outputs, inputs)
        if not self.scheme.symmetric:
            self._check_zeros(outputs, inputs)
        if self._has(self.groups_part) or self.scheme.act_order:
            self._expect(self.groups_part, _INDICES, inputs)

    def inputs(self) -> int:
        return self._shape("weight")[1]

    def unpack(self) -> tuple[Tensor, Tensor, Tensor]:
        codes = self._codes()
        scales = self._by_output(self._read(self.scales_part), len(codes))
        if not self.scheme.symmetric:
            return codes, scales, self._zeros(len(codes))
        middle = 0 if self.scheme.is_float else 2 ** (self.scheme.bits - 1)
        return codes, scales, torch.full(scales.shape, middle, dtype=torch.uint8)

    def _check_codes(self, outputs: int, inputs: int) -> None:
        if self.scheme.bits != 8:
            raise StartupError(f"{self.name('weight')} has 4 bits and is not packed; Baton reads pack-quantized")
        self._expect("weight", ("F8_E4M3",) if self.scheme.is_float else ("I8",), outputs, inputs)

    def _check_zeros(self, outputs: int, inputs: int) -> None:
        self._expect_tiles("weight_zero_point", ("I8",), outputs, inputs)

    def _codes(self) -> Tensor:
        return self._read("weight") if self.scheme.is_float else self._unsigned("weight")

    def _zeros(self, outputs: int) -> Tensor:
        return self._by_output(self._unsigned("weight_zero_point"), outputs)

    def _unsigned(self, part: str) -> Tensor:
        return self._read(part).view(torch.uint8).add(2 ** (self.scheme.bits - 1))  # the sum wraps around

    def _expect_tiles(self, part: str, types: tuple[str, ...], outputs: int, inputs: int) -> None:
        """Writers differ in whether they keep a dimension of 1."""
        shape = (_tiles(outputs, self.scheme.outputs), _tiles(inputs, self.scheme.inputs))
        is_alike = self._has(part) and [n for n in self._shape(part) if n != 1] == [n for n in shape if n != 1]
        self._expect(part, types, *(self._shape(part) if is_alike else shape))

    def _by_output(self, tiles: Tensor, outputs: int) -> Tensor:
        rows = tiles.reshape(_tiles(outputs, self.scheme.outputs), -1)
        return rows[torch.arange(outputs) // (self.scheme.outputs or outputs)]


class Fp8Blocks(Plain):
    """FP8 with a scale for each block. The scales multiply the weights, although their name says "inv"."""

    parts = ("weight", "weight_scale_inv")
    scales_part = "weight_scale_inv"
    groups_part = ""


class Packed(Plain):
    """compressed-tensors' pack-quantized: a word of codes runs along the inputs, and one of zeros along the outputs."""

    parts = ("weight_packed", "weight_shape", *Plain.parts[1:])
    codes_part = "weight_packed"

    def inputs(self) -> int:
        return int(self._read("weight_shape")[1])

    def _check_codes(self, outputs: int, inputs: int) -> None:
        if self.scheme.is_float:
            raise StartupError(f"{self.name('weight_packed')} holds integers, but config.json says FP8")
        self._expect("weight_packed", _WORDS, outputs, self._words(inputs))
        self._expect("weight_shape", _INDICES, 2)
        shape = self._read("weight_shape").tolist()
        if shape != [outputs, inputs]:
            raise StartupError(f"{self.name('weight_shape')} is {shape}, but config.json implies {[outputs, inputs]}")

    def _check_zeros(self, outputs: int, inputs: int) -> None:
        if self.scheme.outputs == 1:
            self._expect("weight_zero_point", _WORDS, self._words(outputs), _tiles(inputs, self.scheme.inputs))
        else:
            super()._check_zeros(outputs, inputs)

    def _codes(self) -> Tensor:
        return self._split(self._read("weight_packed"))[:, : self.inputs()]

    def _zeros(self, outputs: int) -> Tensor:
        if self.scheme.outputs == 1:
            return self._split(self._read("weight_zero_point").T).T[:outputs]
        return super()._zeros(outputs)


# For each format, the tensors that mark a layer as quantized. The first that a layer has decides its layout.
LAYOUTS: dict[str, dict[str, type[TensorLayout]]] = {
    "awq": {"qweight": Awq},
    "gptq": {"qweight": Gptq},
    "gptq_v2": {"qweight": GptqV2},
    "compressed-tensors": {"weight_packed": Packed, "weight_scale": Plain},
    "fp8": {"weight_scale_inv": Fp8Blocks, "weight_scale": Plain},
}


def _tiles(size: int, tile: int) -> int:
    return -(-size // tile) if tile else 1
