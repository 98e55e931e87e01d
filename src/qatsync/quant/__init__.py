"""Formats, recipes, targets, range state and the reference arithmetic."""
