"""`iter_merged_weights` and `save_merged`: the base with its adapters merged in."""
