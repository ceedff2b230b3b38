"""One TensorRT adapter for 8.6, 10, 11 and RTX. Each class is handed the module to use."""
