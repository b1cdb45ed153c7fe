"""PEFT's, transformers' and torch's files, written atomically."""
