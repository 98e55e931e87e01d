"""Deciding what is quantized, from a graph, a recipe and a target."""
