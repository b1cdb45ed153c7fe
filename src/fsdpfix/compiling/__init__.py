"""`compile=`: compiled blocks, CUDA graphs and the loss in chunks. It knows no FSDP generation."""
