"""`fsdpfix plan`, `fsdpfix check` and `verify`. The library never imports this package."""

# For `verify`. It is here so that the argument parser can read it without importing `verify`.
MOST_RANKS = 64
