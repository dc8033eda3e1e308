"""Turns text and records into megatrain's token file, with a model's own tokenizer and chat template."""
