"""`fsdpfix check`: shrink a model, make up batches for it, and `verify` it."""
