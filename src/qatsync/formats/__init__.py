"""Number formats, recipes and the reference arithmetic."""
