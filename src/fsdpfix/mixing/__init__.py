"""Mixed batches: `model(..., adapter_names=[...])` trains each row with its own LoRA adapter."""
