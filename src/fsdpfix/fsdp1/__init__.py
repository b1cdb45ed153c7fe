"""The engine of `apply_fsdp1`, and the auto-wrap policies. It never imports `fsdp2`."""
