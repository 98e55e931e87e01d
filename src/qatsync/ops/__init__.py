"""The torch functions that quantization cares about. ``table.py`` lists their families."""
