"""Language models: their files, their families, tokenizers, sampling and chat."""
