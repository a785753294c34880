"""Decoder-only language models, built from a Hugging Face configuration with no weights."""
