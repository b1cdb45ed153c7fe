"""transformers: Trainer and `save_pretrained`. `host.py` lists what is replaced."""
