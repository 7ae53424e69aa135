"""Reads ONNX files into graphs, and rewrites them."""
