"""Reading ONNX, making input data and rewriting graphs."""
