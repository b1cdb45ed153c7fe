"""Training loops. Each runs unchanged on the ranks and in the oracle."""

import contextlib
import tempfile

import peft
import pytest
import torch
from harness import device

import fsdpfix

from . import models


def clipped(run):
    optimizer = run.optimizer()
    for step in range(3):
        run.backward(step)
        norm = run.engine.clip(run.model, 0.05)
        for rank in run.ranks:
            run.record(rank, norm)
        optimizer.step()
        optimizer.zero_grad()


def accumulate(sync):
    def loop(run):
        optimizer = run.optimizer()
        for step in range(0, 6, 2):
            with contextlib.nullcontext() if sync else run.engine.no_sync(run.model):
                run.backward(step)
            run.step(optimizer, step + 1)

    return loop


def abandon_accumulation(set_to_none):
    def loop(run):
        optimizer = run.optimizer()
        for step in range(3):
            with run.engine.no_sync(run.model):
                run.backward(step + 7)
            optimizer.zero_grad(set_to_none=set_to_none)
            run.step(optimizer, step)

    return loop


def _reference(run, step, rank, mode=torch.no_grad):
    with mode(), run.inner.disable_adapter():
        run.record(rank, run.loss(step, rank))


def reference(when, mode=torch.no_grad):
    def loop(run):
        def loss(step, rank):
            if when == "before":
                _reference(run, step, rank, mode)
            value = run.loss(step, rank)
            if when == "between":
                _reference(run, step, rank, mode)
            return value

        optimizer = run.optimizer()
        for step in range(3):
            run.backward(step, loss)
            for rank in run.ranks if when == "after" else ():
                _reference(run, step, rank, mode)
            optimizer.step()
            optimizer.zero_grad()

    return loop


def two_forwards(run):
    optimizer = run.optimizer()
    for step in range(3):
        run.step(optimizer, step, lambda s, r: run.loss(s, r) - 0.5 * run.loss(s + 5, r))


def two_backwards(run):
    optimizer = run.optimizer()
    for step in range(3):
        for rank in run.ranks:
            first, second = run.loss(step, rank), run.loss(step + 5, rank)
            run.model.zero_grad() if rank == run.ranks[0] else None
            (first / len(run.ranks)).backward()
            (second / len(run.ranks)).backward()
        optimizer.step()


def switch_adapters(run):
    adapters = [param for name, param in run.model.named_parameters() if "lora_" in name]
    optimizer = run.scenario.optimizer(adapters)
    for step, name in enumerate(["other", "default", "other"]):
        run.inner.set_adapter(name)
        run.step(optimizer, step)


def own_adapter(run):
    adapters = [param for name, param in run.model.named_parameters() if "lora_" in name]

    def loss(step, rank):
        run.inner.set_adapter(["default", "other"][(rank + step) % 2])
        return run.loss(step, rank)

    optimizer = run.scenario.optimizer(adapters)
    for step in range(3):
        run.step(optimizer, step, loss)


def add_adapter(init=False, **options):
    def loop(run):
        run.step(run.optimizer(), 0)
        torch.manual_seed(run.ranks[0])  # each rank draws its own, and rank 0's must win
        config = models.lora_config(["v_proj", "up_proj"], init_lora_weights=init, **options)
        run.inner.add_adapter("late", config)
        run.inner.set_adapter("late")
        optimizer = run.optimizer()
        for step in (1, 2):
            run.step(optimizer, step)

    return loop


def load_adapter(run):
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(5)
        models.lora(models.llama(), ["k_proj", "v_proj"]).save_pretrained(folder)
        run.step(run.optimizer(), 0)
        run.inner.load_adapter(folder, "loaded", is_trainable=True)
    run.inner.set_adapter("loaded")
    optimizer = run.optimizer()
    for step in (1, 2):
        run.step(optimizer, step)


def load_over_adapter(run, step):
    torch.manual_seed(step + 1)
    state = peft.get_peft_model_state_dict(models.lora(models.llama()))
    peft.set_peft_model_state_dict(run.inner, state)


def delete_adapter(run):
    run.step(run.optimizer(), 0)
    run.inner.base_model.delete_adapter("other")
    optimizer = run.optimizer()
    for step in (1, 2):
        run.step(optimizer, step)


def evaluate(run, step, mode=torch.no_grad):
    for rank in run.ranks:
        with mode():
            run.record(rank, run.loss(step, rank))


def swap_ema(assign=False, mode=torch.no_grad):
    def put(params, values):
        for param, value in zip(params, values, strict=True):
            if assign:
                param.data = value.clone()
            else:
                param.data.copy_(value)

    def loop(run):
        def trainable():
            return [param for param in run.model.parameters() if param.requires_grad]

        optimizer = run.optimizer()
        ema = [0.3 * param.detach() for param in trainable()]
        for step in range(3):
            run.step(optimizer, step)
            evaluate(run, step, mode)
            backup = [param.detach().clone() for param in trainable()]
            ema = [0.7 * old + 0.3 * new for old, new in zip(ema, backup, strict=True)]
            put(trainable(), ema)
            evaluate(run, step, mode)
            put(trainable(), backup)

    return loop


def evaluate_first(mode):
    def loop(run):
        evaluate(run, 9, mode)
        optimizer = run.optimizer()  # built after a forward pass
        for step in range(3):
            run.step(optimizer, step)

    return loop


def between_steps(action):
    """Train, and call `action(run, step)` after each step but the last."""

    def loop(run):
        for step in range(3):
            run.step(run.optimizer(), step)
            if step < 2:
                action(run, step)
                evaluate(run, step)

    return loop


def generate(run, step, **options):
    for rank in run.ranks:
        ids = run.batch(step, rank)["input_ids"]
        length = 2 + 3 * ((rank + step) % 2)
        options = {**options, "max_new_tokens": length, "do_sample": False}
        run.record(rank, run.engine.call(run.model, "generate", input_ids=ids, **options))


def generate_gathered(run, step):
    with fsdpfix.gathered(run.model):
        generate(run, step)


def hydra(run, step):
    for rank in run.ranks:
        with torch.no_grad():
            ids = run.batch(step, rank)["input_ids"]
            run.record(rank, run.engine.call(run.model, "forward_hydra", ids))


def edit_base(run, step):
    for name, param in run.model.named_parameters():
        if not param.requires_grad and ("embed" in name or f"layers.{step}" in name):
            param.data.mul_(0.8)


def reload_base(run, step):
    run.model.load_state_dict({k: 0.9 * v for k, v in run.model.state_dict().items()})


def unfreeze(run, step):
    for name, param in run.model.named_parameters():
        if ["layers.1.mlp", "norm"][step] in name:
            param.requires_grad_(True)


def move_inner_model(run, step):
    """As verl offloads: the model under the root gets new storage, and the root is not told."""
    run.inner.base_model.model.to("cpu").to(device())
    run.inner.base_model.model.double().float()


def cast_model(run, step):
    run.model.to([torch.float64, torch.float32][step])


def merge(run, step):
    run.inner.merge_adapter()
    evaluate(run, step)
    run.inner.unmerge_adapter()


def merge_gathered(run, step):
    with fsdpfix.gathered(run.model):
        run.inner.merge_adapter()
    evaluate(run, step)
    run.inner.unmerge_adapter()


def unshard_by_hand(run, step):
    """After a forward pass that no backward follows, `unshard()` must show the edited weights."""
    evaluate(run, step, torch.enable_grad)
    edit_base(run, step)
    if run.sharded:
        run.model.unshard()
    for rank in run.ranks:
        run.record(rank, run.inner.get_input_embeddings().weight.clone())
    if run.sharded:
        run.model.reshard()


def combine_adapters(run, step):
    run.inner.add_weighted_adapter(["default"], [0.5], f"mix{step}", combination_type="linear")
    run.inner.set_adapter(f"mix{step}")


def purge(run, step):
    fsdpfix.purge_fsdp(run.model)


def purge_before_backward(run):
    def loss(step, rank):
        value = run.loss(step, rank)
        fsdpfix.purge_fsdp(run.model)
        return value

    optimizer = run.optimizer()
    for step in range(3):
        run.step(optimizer, step, loss)


def call_parts(run):
    """The embedding, the trunk and the head, each called from outside."""
    base = run.inner.get_base_model()

    def loss(step, rank):
        ids = run.batch(step, rank)["input_ids"]
        hidden = base.model(inputs_embeds=base.get_input_embeddings()(ids))[0]
        return torch.nn.functional.cross_entropy(base.lm_head(hidden).flatten(0, 1), ids.flatten())

    optimizer = run.optimizer()
    for step in range(3):
        run.step(optimizer, step, loss)


def scale_logits_in_place(run):
    """As verl applies a temperature. FSDP2's hook on the logits is lost."""

    def loss(step, rank):
        return run.model(run.batch(step, rank)["input_ids"]).logits.div_(2).square().mean()

    optimizer = run.optimizer()
    for step in range(3):
        run.step(optimizer, step, loss)


def call_forward(run):
    optimizer = run.optimizer()
    for step in range(3):
        run.step(optimizer, step, lambda s, r: run.model.forward(**run.batch(s, r)).loss)


def compiled(run):
    model = torch.compile(run.model, backend="aot_eager")
    optimizer = run.optimizer()
    for step in range(3):
        run.step(optimizer, step, lambda s, r: model(**run.batch(s, r)))


def retry(where, error=MemoryError, clear="optimizer"):
    """Each step fails once in the middle block, on every rank, and is then run again."""

    def fail(*unused):
        raise error("planted")

    def hook(module, args, output):
        output.register_hook(fail) if where == "backward" else fail()

    def loop(run):
        optimizer = run.optimizer()
        layer = next(m for n, m in run.inner.named_modules() if n.endswith("1.mlp"))
        for step in range(3):
            run.backward(step + 3)
            with layer.register_forward_hook(hook), pytest.raises(error, match="planted"):
                run.backward(step + 6)
            (optimizer if clear == "optimizer" else run.model).zero_grad()
            run.step(optimizer, step)

    return loop


def untie_head(run, step):
    if step == 0:
        torch.manual_seed(7)
        weight = torch.randn(models.VOCAB, models.WIDTH) / 10
        run.inner.get_output_embeddings().weight = torch.nn.Parameter(weight.to(device()), False)


def generate_before_backward(run):
    def loss(step, rank):
        value, ids = run.loss(step, rank), run.batch(step, rank)["input_ids"]
        run.model.generate(input_ids=ids, max_new_tokens=2 * rank)  # none on the first rank
        return value

    optimizer = run.optimizer()
    for step in range(3):
        run.step(optimizer, step, loss)


def assisted(run, step):
    torch.manual_seed(3)
    draft = models.llama(num_hidden_layers=1).to(run.batch(0, 0)["input_ids"].device)
    generate(run, step, assistant_model=draft)


def load_inside_gathered(run, step):
    with fsdpfix.gathered(run.model):
        state = {key: 0.9 * value for key, value in run.inner.state_dict().items()}
        run.inner.load_state_dict(state)
        run.inner.to(next(iter(state.values())).device)


def zero_inside_gathered(run, step):
    run.backward(5)
    with fsdpfix.gathered(run.model):
        run.model.zero_grad(set_to_none=bool(step))
