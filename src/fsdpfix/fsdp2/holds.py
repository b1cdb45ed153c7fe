"""Why a unit's unsharded parameters may stay in memory after its call.

Note [Cached parameters]
~~~~~~~~~~~~~~~~~~~~~~~~
In FSDP2 a module holds either its shards, with the unsharded parameters freed, or the unsharded
parameters. Between passes the second is unsafe, since an edit, a new optimizer or `zero_grad()`
would never reach the shards. So fsdpfix has a third state: the module holds its shards, and the
unsharded parameters stay in memory (`Param.cached`). To torch that is a sharded unit, so at worst
it all-gathers again.

A pass that ends with a backward pass pending leaves cached whatever is unsharded then. Beyond that,
a parameter stays only if it is `Param.resident`, or its unit has one of the `Holds` below. A later
forward pass trusts a cached value only if its shard has been watched for edits in the meantime.
"""

from dataclasses import dataclass


@dataclass
class Holds:
    """One unit's reasons. They are fields and not a set, because `torch.compile` traces the hook
    that sets `compiled`, and would compile again whenever a set had changed."""

    # The user has called `set_reshard_after_forward(False)`.
    user_after_forward: bool = False
    # It is cached for the next pass, by `unshard()` or a `set_reshard_after_*` call.
    next_pass: bool = False
    # A compiled graph reads it with no hook around the read, so all of backward needs it.
    compiled: bool = False
    # It is a head that the model may read without calling it, as a fused loss does.
    read_without_call: bool = False
    # The nodes that `create_graph=True` made read its memory, and may run at any time.
    double_backward: bool = False
    # `generate` will run it again for the next token, and the device has room for it.
    generation: bool = False
    # It is a block whose parameters are all resident and frozen. FSDP2's hooks skip it.
    resident: bool = False
