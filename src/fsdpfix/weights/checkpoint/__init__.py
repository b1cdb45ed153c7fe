"""`save_checkpoint` and `load_checkpoint`, with their file format.

`checkpoints` saves the weights itself. Each other kind of state has a file that both collects it
and restores it:

    optimizer_state    each optimizer's state and parameter groups, by parameter name;
                       `optimizer_entries` lays it out in the checkpoint
    method_state       what PEFT's methods keep outside parameters and buffers
    random_state       each rank's random generators
    rank_state         whatever may differ between the ranks: the user's `extra`, and
      module_state       buffers and `get_extra_state()`
      rank_local_state   parameters in `ignored_params`, with their optimizer state

`storage` writes and verifies the folder, through `dcp_shards`.
"""
