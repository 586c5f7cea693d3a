"""TRL's side of the step benchmark, at the fastest CPU settings found for it."""

import sys
from pathlib import Path

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from turns import Turns

turns = Turns()
job = turns.job


class EndOfStep(TrainerCallback):
    def on_step_end(self, *args: object, **kwargs: object) -> None:
        turns.end_step()


config = GRPOConfig(
    output_dir=str(Path(sys.argv[1]).parent / "trl"),
    use_cpu=True,
    bf16=False,
    model_init_kwargs={"dtype": "float32"},
    gradient_checkpointing=False,
    per_device_train_batch_size=job["peer_microbatch"],
    gradient_accumulation_steps=job["prompts_per_step"] * job["samples"] // job["peer_microbatch"],
    num_generations=job["samples"],
    max_completion_length=job["new_tokens"],
    temperature=1.0,
    beta=0.0,
    learning_rate=job["lr"],
    lr_scheduler_type="constant",
    optim="adamw_torch_fused",
    max_steps=job["steps"],
    shuffle_dataset=False,
    save_strategy="no",
    logging_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
dataset = Dataset.from_list([{"prompt": prompt} for prompt in job["prompts"]])
GRPOTrainer(job["model"], turns.reward, config, dataset, callbacks=[EndOfStep()]).train()
