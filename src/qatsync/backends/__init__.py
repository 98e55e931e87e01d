"""Which code computes a quantizer: the reference, a CPU shortcut, a compiled form or Triton."""
