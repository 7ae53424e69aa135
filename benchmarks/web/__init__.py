"""Exported models in Chromium, beside onnxruntime-web and TF.js."""
