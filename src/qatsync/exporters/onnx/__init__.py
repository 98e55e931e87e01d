"""ONNX with Q/DQ nodes, for ONNX Runtime and TensorRT."""
