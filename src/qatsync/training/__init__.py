"""Preparing a model, and what happens around its training steps."""
