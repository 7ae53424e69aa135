"""One shader IR, a builder for it, and a writer for each shader language."""
