"""Attention without stored scores: they exist a few at a time, under a running softmax."""
