"""audiocraft's FSDP wrapper restores its best weights after an evaluation.

torchrun --standalone --nproc-per-node 2 examples/hosts/with_audiocraft.py
"""

import tiny
import torch
from audiocraft.optim.fsdp import _FSDPFixStateDict as Wrapper
from torch.distributed.fsdp import ShardingStrategy, StateDictType

import fsdpfix

fsdpfix.patch("audiocraft")  # the one line

device = tiny.join_ranks()
torch.manual_seed(0)
model = Wrapper(
    torch.nn.Linear(4, 4),
    sharding_strategy=ShardingStrategy.SHARD_GRAD_OP,
    use_orig_params=True,
    device_id=device,
)
Wrapper.set_state_dict_type(model, StateDictType.LOCAL_STATE_DICT)

inputs = torch.ones(4, device=device)
best = {name: 2 * value for name, value in model.state_dict().items()}
with torch.no_grad():
    before = model(inputs)
    model.load_state_dict(best)
    print(f"the output grew {(model(inputs).norm() / before.norm()).item():.1f} times")
