"""NumPy's functions, each written as calls of ONNX's ops. `texelrt.numpy` gathers them."""
