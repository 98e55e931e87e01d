"""Triton kernels for eager CUDA. Importing any of them imports Triton."""
