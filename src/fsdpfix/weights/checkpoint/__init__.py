"""`save_checkpoint` and `load_checkpoint`, with their file format."""
