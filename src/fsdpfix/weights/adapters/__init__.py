"""`adapter_state_dict`, `save_adapter` and `load_adapter`, with their file formats."""
