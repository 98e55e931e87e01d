"""Finding where a model is quantized, and applying that while it runs."""
