"""What a run is told to do. flags.py says what each field means."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qatsync.formats.recipe import Recipe, get_recipe, recipe_from_json

StoredRecipe = str | dict[str, Any]  # a name, or the content of a recipe file
AUGMENTATION = ("augment", "random_erase")  # the settings that go with trained weights


def as_recipe(stored: StoredRecipe) -> Recipe:
    return get_recipe(stored) if isinstance(stored, str) else recipe_from_json(stored)


def recipe_name(stored: StoredRecipe) -> str:
    return stored if isinstance(stored, str) else "(from a file)"


@dataclass(frozen=True)
class Settings:
    data_path: str | None = None
    cache_dataset: bool = False
    workers: int = 16
    holdout: int = 0
    augment: str = "resized-crop"
    random_erase: float = 0.0
    # None stands for the model's own value.
    image_size: int | None = None
    train_crop_size: int | None = None
    val_resize_size: int | None = None
    val_crop_size: int | None = None
    crop_mode: str | None = None
    interpolation: str | None = None
    mean: list[float] | None = None
    std: list[float] | None = None

    model: str = "mobilenet_v2"
    weights: str | None = None

    recipe: StoredRecipe = "int8"
    target: str = "onnxruntime"
    tune: bool | None = None  # None: unless there is a calibration method, or nothing to keep
    float_if_faster: bool = True
    calibration: str | None = None
    num_calibration_batches: int = 32
    num_observer_update_epochs: int = 4
    num_batch_norm_update_epochs: int = 3
    distill: float = 0.0
    distills_by_default: bool = False  # and so not from a float model that knows nothing
    distill_temperature: float = 1.0
    reestimate_batches: int = 0
    post_training_quantize: bool = False
    test_only: bool = False

    epochs: int = 90
    start_epoch: int = 0
    batch_size: int = 32
    global_batch_size: int | None = None
    accumulation_steps: int = 1
    eval_batch_size: int = 128
    drop_last: bool = False
    opt: str = "sgd"
    lr: float = 1e-4
    momentum: float = 0.9
    weight_decay: float = 1e-4
    lr_scheduler: str = "step"
    lr_step_size: int = 30
    lr_gamma: float = 0.1
    lr_warmup_epochs: float = 0.0
    label_smoothing: float = 0.0
    clip_grad_norm: float | None = None
    seed: int = 0

    float_epochs: int = 0
    float_lr: float | None = None
    float_warmup_epochs: float | None = None

    device: str | None = None
    nproc: int | None = None
    world_size: int = 1
    dist_url: str = "env://"
    dist_timeout: float = 1800.0
    find_unused_parameters: bool = False
    amp: str = "off"
    # None stands for on with a GPU, off without.
    compile: bool | None = None
    cuda_graph: bool = True
    channels_last: bool | None = None

    output_dir: str = "."
    resume: str = ""
    checkpoint_every: int = 1000
    print_freq: int = 10
    export: bool = True

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Settings":
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in values.items() if name in names})

    @property
    def output(self) -> Path | None:
        """The folder to write to, or None for a run that leaves no files."""
        return Path(self.output_dir) if self.output_dir and not self.test_only else None

    @property
    def calibration_method(self) -> str:
        """With few bits, a range that covers every outlier leaves the rest only a code or two."""
        activations = as_recipe(self.recipe).activations
        return self.calibration or ("mse" if activations and activations.bits < 8 else "minmax")

    @property
    def runs_qat(self) -> bool:
        return not (self.test_only or self.post_training_quantize)

    @property
    def runs_float(self) -> bool:
        return self.float_epochs > 0 and not self.test_only
