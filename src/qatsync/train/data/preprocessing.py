"""The sizes and statistics that a model expects of its input."""

from dataclasses import dataclass, field, fields
from typing import Any

from qatsync.train.settings import Settings

Size = int | list[int]  # one side, or height and width


def height_and_width(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def shortened(size: list[int]) -> Size:
    return size[0] if size[0] == size[1] else size


@dataclass(frozen=True)
class Preprocessing:
    train_crop_size: Size = 224
    val_resize_size: Size = 256
    val_crop_size: Size = 224
    interpolation: str = "bilinear"
    mean: list[float] = field(default_factory=lambda: [0.485, 0.456, 0.406])
    std: list[float] = field(default_factory=lambda: [0.229, 0.224, 0.225])
    crop_mode: str = field(default="center", metadata={"optional": True})

    @property
    def train_shape(self) -> tuple[int, int]:
        return height_and_width(self.train_crop_size)

    @property
    def val_shape(self) -> tuple[int, int]:
        return height_and_width(self.val_crop_size)

    @classmethod
    def choose(cls, settings: Settings, own: dict[str, Any]) -> "Preprocessing":
        """Flags come first, then the model's ``own`` values, then ImageNet's."""
        values = dict(own)
        if side := settings.image_size:
            usual = cls(**own)
            # Only random resized crops teach a model to expect a closer view.
            zoom = height_and_width(usual.val_resize_size)[0] / usual.val_shape[0]
            resized = round(side * zoom) if settings.augment == "resized-crop" else side
            values.update(train_crop_size=side, val_crop_size=side, val_resize_size=resized)
        flags = {entry.name: getattr(settings, entry.name) for entry in fields(cls)}
        return cls(**values | {name: value for name, value in flags.items() if value is not None})
