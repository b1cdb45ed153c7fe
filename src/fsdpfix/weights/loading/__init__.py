"""`from_pretrained`: loading a base model so that no rank holds all of it."""
