"""The training step and the forward pass as ONNX graphs, for clients that have no torch."""
