"""Token-by-token decoding of transformers models: what `LocalEngine` runs on."""
