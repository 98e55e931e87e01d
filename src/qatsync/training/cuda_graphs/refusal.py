"""Why a model runs eagerly."""


class NotReplayable(Exception):
    """Its text completes the sentence "The model runs without CUDA graphs, because ..."."""
