"""The engine of `apply_fsdp2`. It never imports `fsdp1`."""
