"""`fsdpfix plan`, `fsdpfix check` and `verify`. The library never imports this package."""
