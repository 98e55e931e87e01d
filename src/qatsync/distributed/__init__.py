"""Collectives between the processes that train one model. Nothing here knows about quantization."""
