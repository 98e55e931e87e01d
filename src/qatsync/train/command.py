"""``qatsync train``."""

import argparse

from qatsync._imports import missing_for, require
from qatsync.targets import get_target
from qatsync.train import launch
from qatsync.train.flags import add_arguments
from qatsync.train.resolve import resolve
from qatsync.train.settings import Settings
from qatsync.train.world import Placement, joined, pick_device

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> int:
    placement = Placement.from_environment(getattr(args, "world_size", 1))
    settings = resolve(vars(args), launched=placement is not None)
    pick_device(settings.device, local_rank=0)
    if placement is not None:
        if settings.nproc not in (None, placement.local_size):
            raise ValueError("the launcher has already started the workers; leave out --nproc")
        return work(settings, placement)
    if settings.world_size > 1:
        raise ValueError("--world-size starts no workers; use --nproc, torchrun or srun")
    if (settings.nproc or 1) > 1:
        return launch.supervise(work, settings)
    return work(settings, Placement())


def work(settings: Settings, placement: Placement) -> int:
    """One worker's whole job."""
    # A missing package should not come to light after hours of training.
    for package in ("numpy", "PIL", "filelock", "psutil", "tqdm", "torchvision"):
        require(package, "train")
    for package in ("onnxruntime", "onnxscript") if settings.export else ():
        require(package, "train")
    if settings.export and (advice := missing_for(get_target(settings.target).exporter)):
        raise ModuleNotFoundError(advice)
    from qatsync.train.trainer import train

    with joined(settings, placement) as world:
        return train(settings, world)
