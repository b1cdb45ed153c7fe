"""trlx's PPO with LoRA under DDP. trlx is not on PyPI: install it from its repository.

accelerate launch --num_processes 2 examples/hosts/with_trlx.py [MODEL]
"""

import sys

import trlx
from peft import LoraConfig
from trlx.data.default_configs import default_ppo_config

import fsdpfix

fsdpfix.patch("trlx")  # the one line

config = default_ppo_config()
config.model.model_path = config.tokenizer.tokenizer_path = (sys.argv[1:] or ["gpt2"])[0]
config.model.peft_config = LoraConfig(r=4, task_type="CAUSAL_LM")
config.train.tracker, config.train.checkpoint_dir = None, "out/trlx"
config.train.total_steps, config.train.batch_size, config.train.seq_length = 4, 4, 32
config.method.num_rollouts = config.method.chunk_size = 4
config.method.gen_kwargs["max_new_tokens"] = 8

trlx.train(
    reward_fn=lambda samples, **unused: [float(sample.count("a")) for sample in samples],
    prompts=["The film was", "I thought that"] * 8,
    eval_prompts=["The film was"] * 2,
    config=config,
)
