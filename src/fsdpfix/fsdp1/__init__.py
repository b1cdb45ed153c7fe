"""`apply_fsdp1` and the auto-wrap policies. This package gets fixes and refusals, no features.

There are two ways to run adapters under FSDP1:

- `apply_fsdp1` (`apply`) lets FSDP1 hold the shards, and runs the collectives itself. Start at
  Note [FSDP1 stays idle] in `flat_param` and Note [The order of FSDP1's collectives] in `schedule`.
- An auto-wrap policy (`policy`) only chooses where FSDP1 wraps. Plain FSDP1 runs the model.
"""
