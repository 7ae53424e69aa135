"""Sessions: they trace a graph into plans, keep them, and run them."""
