"""A tiny GPT-2 under the real `Trainer`. It overfits, so its best checkpoint is an early one."""

import argparse

import torch
from pausing import pause_if_requested
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("out")
parser.add_argument("--resume-from")
parser.add_argument("--save-on-sigterm", action="store_true")
parser.add_argument("--spoil-by", type=float, help="Multiplies the weights at step 35.")
arguments = parser.parse_args()


class PauseCallback(TrainerCallback):
    def on_step_end(self, args, state, control, **_):  # A save within a step would follow its draws for dropout.
        jit_managers = [
            callback.jit_manager for callback in trainer.callback_handler.callbacks if hasattr(callback, "jit_manager")
        ]
        pause_if_requested(state.global_step, lambda: any(manager.is_checkpoint_requested for manager in jit_managers))
        if arguments.spoil_by and state.global_step == 35:
            for weight in model.parameters():
                weight.data *= arguments.spoil_by


def generate_samples(count):
    return [{"input_ids": row, "labels": row} for row in torch.randint(50, (count, 8))]


set_seed(0)
config = GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
training_arguments = TrainingArguments(
    arguments.out,
    use_cpu=True,
    max_steps=60,
    learning_rate=0.01,
    per_device_train_batch_size=4,
    eval_strategy="steps",
    eval_steps=10,
    save_steps=10,
    save_total_limit=3,
    load_best_model_at_end=True,
    enable_jit_checkpoint=arguments.save_on_sigterm,
    report_to=[],
    disable_tqdm=True,
)
model = GPT2LMHeadModel(config)
trainer = Trainer(
    model,
    training_arguments,
    train_dataset=generate_samples(16),
    eval_dataset=generate_samples(8),
    callbacks=[PauseCallback()],
)
trainer.train(resume_from_checkpoint=arguments.resume_from)
if trainer.state.global_step == training_arguments.max_steps:
    assert trainer.state.best_global_step == 10
    last_weights = load_file(
        f"{arguments.out}/checkpoint-60/model.safetensors"
    )  # The model itself is back at its best.
    torch.save({"best": model.state_dict(), "last": last_weights}, f"{arguments.out}/weights.bin")
