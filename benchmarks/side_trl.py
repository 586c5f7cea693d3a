"""TRL's side of a race, at the fastest CPU settings found for it."""

import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback
from turns import Turns

turns = Turns()
job = turns.job


class EndOfStep(TrainerCallback):
    def on_step_end(self, *args: object, model: torch.nn.Module, **kwargs: object) -> None:
        turns.end_step(model)


rows = job["per_step"] * job.get("samples", 1)
common = {
    "output_dir": str(turns.folder / "trl"),
    "use_cpu": not turns.on_gpu,
    "bf16": turns.on_gpu and torch.cuda.is_bf16_supported(including_emulation=False),
    "model_init_kwargs": {"dtype": "float32"},
    "gradient_checkpointing": False,
    "per_device_train_batch_size": job["peer_microbatch"],
    "gradient_accumulation_steps": rows // job["peer_microbatch"],
    "learning_rate": job["lr"],
    "lr_scheduler_type": "constant",
    "optim": "adamw_torch_fused",
    "max_steps": job["steps"],
    "seed": job["seed"],
    "save_strategy": "no",
    "logging_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
given = {"model": job["model"], "train_dataset": Dataset.from_list(job["rows"]), "callbacks": [EndOfStep()]}
in_order = {"train_sampling_strategy": "sequential"}
if job["kind"] == "grpo":
    config = trl.GRPOConfig(
        num_generations=job["samples"],
        max_completion_length=job["new_tokens"],
        temperature=1.0,
        beta=0.0,
        shuffle_dataset=False,
        use_vllm=job["engine"] == "vllm",
        vllm_mode="colocate",
        vllm_importance_sampling_correction=False,  # It costs a pass, and we make none on fresh samples.
        **common,
    )
    trl.GRPOTrainer(reward_funcs=turns.reward, args=config, **given).train()
elif job["kind"] == "sft":
    trl.SFTTrainer(args=trl.SFTConfig(**common, **in_order), **given).train()
else:
    trl.DPOTrainer(args=trl.DPOConfig(**common, **in_order), **given).train()
