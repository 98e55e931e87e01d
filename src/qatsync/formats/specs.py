"""The formats that a recipe asks for. A target turns them into those of ``scaled.py``."""

from dataclasses import dataclass
from typing import Literal

from qatsync.formats.fp4 import Float4E2M1
from qatsync.formats.fp8 import Float8E4M3
from qatsync.formats.integer import Integer
from qatsync.formats.numbers import NumberFormat

NUMBER_FORMATS: dict[str, type[NumberFormat]] = {
    "int": Integer,
    "fp8_e4m3": Float8E4M3,
    "nvfp4": Float4E2M1,
    "mxfp4": Float4E2M1,
}


@dataclass(frozen=True)
class Weights:
    """Weights without a zero point, and one scale ``per`` tensor, output channel or group.

    A group is ``group_size`` consecutive input features of one output channel. Convolutions, and
    layers whose input size is no multiple of it, get a scale per channel instead.

    No weight is clipped. With ``learned``, each channel's scales are narrowed by a ratio that the
    optimizer trains, and the largest weights are.

    Args:
        bits: From 2 to 8.
        per: What shares a scale: ``"tensor"``, ``"channel"`` or ``"group"``.
        group_size: A power of two from 16. It counts only with ``per="group"``.
        learned: The optimizer trains the scales, except those of recurrent layers.
        format: ``"int"`` or ``"fp8_e4m3"``; for the target ``"vllm"`` also ``"nvfp4"``, in groups
            of 16, or ``"mxfp4"``, in groups of 32.
    """

    bits: int = 8
    per: Literal["tensor", "channel", "group"] = "channel"
    group_size: int = 32
    learned: bool = False
    format: str = "int"

    def __post_init__(self) -> None:
        if not isinstance(self.bits, int) or not 2 <= self.bits <= 8:
            raise ValueError(f"weights take 2 to 8 bits, not {self.bits!r}")
        if self.per not in ("tensor", "channel", "group"):
            raise ValueError(f"per must be 'tensor', 'channel' or 'group', not {self.per!r}")
        if self.group_size < 16 or self.group_size & (self.group_size - 1):
            raise ValueError(f"group_size must be a power of two from 16, not {self.group_size}")
        number_format(self, signed=True)


@dataclass(frozen=True)
class Activations:
    """Quantized activations. By default each site has one range, which follows what it sees.

    Args:
        bits: 4, 8 or 16.
        dynamic: Take a range from each token (each sample, for a convolution) as it comes.
        learned: The optimizer trains the width of each range.
        format: ``"int"`` or ``"fp8_e4m3"``.
    """

    bits: int = 8
    dynamic: bool = False
    learned: bool = False
    format: str = "int"

    def __post_init__(self) -> None:
        if self.bits not in (4, 8, 16):
            raise ValueError(f"activations take 4, 8 or 16 bits, not {self.bits!r}")
        if self.dynamic and self.learned:
            raise ValueError("dynamic activations keep no range, so there is none to be learned")
        if NUMBER_FORMATS.get(self.format) is Float4E2M1:
            raise ValueError(f"{self.format} is a format of weights only")
        number_format(self, signed=True)


def number_format(spec: Weights | Activations, signed: bool) -> NumberFormat:
    if spec.format not in NUMBER_FORMATS:
        names = " or ".join(map(repr, NUMBER_FORMATS))
        raise ValueError(f"format must be {names}, not {spec.format!r}")
    return NUMBER_FORMATS[spec.format].of(int(spec.bits), signed)
