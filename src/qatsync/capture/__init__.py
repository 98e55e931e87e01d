"""Watching a model run, to learn its data flow."""
