"""All that knows Hugging Face transformers: loading, heads, tokenizers and forward passes."""
