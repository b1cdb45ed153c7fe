"""accelerate: its sharding and its checkpoints. `host.py` lists what is replaced."""
