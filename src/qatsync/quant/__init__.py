"""Where pickles from qatsync 0.1.0 look for the classes of a recipe."""
