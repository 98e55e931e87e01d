from qatsync.formats.recipe import Recipe

__all__ = ["Recipe"]
