"""Running one model on several workers. Nothing here knows about quantization."""
