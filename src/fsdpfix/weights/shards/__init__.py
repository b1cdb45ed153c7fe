"""Reading and writing a model's local shards, whatever sharded or wrapped it."""
