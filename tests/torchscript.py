"""Scripted modules, which can still be met although torch 2.16 has no ``torch.jit.script``."""

import warnings

from torch.jit._script import script


def scripted(module):
    with warnings.catch_warnings(action="ignore"):
        return script(module)
