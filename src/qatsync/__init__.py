"""Quantization-aware training of unmodified PyTorch models, on one worker or many."""
