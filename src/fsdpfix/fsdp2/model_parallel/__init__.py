"""FSDP2 beside tensor and expert parallelism, and models that are already sharded."""
