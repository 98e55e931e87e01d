"""Writing a prepared model as an ExecuTorch program for XNNPACK, and running that."""
