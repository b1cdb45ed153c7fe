"""Reading and writing a model's weights, whatever sharded or wrapped it."""
