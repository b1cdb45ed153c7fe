"""What ranks tell each other under either generation of FSDP, besides shards."""
