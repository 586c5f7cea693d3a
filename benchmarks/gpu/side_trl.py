"""A child process that times TRL's GRPO steps, with one of its three samplers."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from .events import Events, run_job, versions
from .workloads import SHAPES, dataset, workload_for

# By default, continuous batching would fill half of the host's memory in every step.
_CACHE_ON_CPU = {"num_blocks": 64, "max_batch_tokens": 256}
# vLLM refuses one that lies outside the vocabulary.
_NO_STOP_TOKEN = {"stop_token_ids": [], "ignore_eos": True}


def main(job: dict[str, Any], events: Events) -> None:
    needed = ["trl", "vllm"] if job["sampler"] == "vllm" else ["trl"]
    for package in needed:
        if find_spec(package) is None:
            events.write("missing", text=f"{package} is not installed. See docs/reference/benchmarks.md.")
            sys.exit(1)
    _train(job, events)


def _train(job: dict[str, Any], events: Events) -> None:
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback, TrainerState

    from .stopwatch import Stopwatch, weight_dtypes

    stopwatch = Stopwatch(job["device"], events)
    details = {"rows in a pass": job["rows_per_pass"], "activation checkpointing": job["checkpointing"]}
    details |= versions("trl", "torch", "transformers")
    if job["sampler"] == "continuous":
        details |= versions("flash-attn", "kernels")
    if job["sampler"] == "vllm":
        details["vllm"] = import_module("vllm").__version__

    class StepEnds(TrainerCallback):
        passes = tokens_seen = 0

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            stopwatch.start()

        def on_substep_end(self, *_: Any, **__: Any) -> None:
            self.passes += 1

        def on_step_end(self, *_: Any, **__: Any) -> None:
            self.passes += 1

        def on_log(self, args: Any, state: TrainerState, control: Any, logs: dict, model: Any, **_: Any) -> None:
            if "grad_norm" not in logs:  # The summary of the run.
                return
            stopwatch.end_step(
                trained_rows=self.passes * args.train_batch_size,
                all_tokens=state.num_input_tokens_seen - self.tokens_seen,
                grad_norm=logs["grad_norm"],
            )
            self.passes, self.tokens_seen = 0, state.num_input_tokens_seen
            events.write("details", weights=weight_dtypes(model), **details)
            stopwatch.start()

    rows = dataset(workload_for(job["workload"], job["shape"]), SHAPES[job["shape"]], job["steps"])
    config = trl.GRPOConfig(output_dir=str(events.folder / "run"), **_settings(job))
    trainer = trl.GRPOTrainer(
        job["model"], stopwatch.reward, args=config, train_dataset=Dataset.from_list(rows), callbacks=[StepEnds()]
    )
    trainer.train()


def _settings(job: dict[str, Any]) -> dict[str, Any]:
    workload = workload_for(job["workload"], job["shape"])
    return {
        "use_cpu": job["device"] == "cpu",
        "bf16": job["dtype"] == "bfloat16",
        "model_init_kwargs": {"dtype": "float32"},
        "gradient_checkpointing": job["checkpointing"],
        "per_device_train_batch_size": job["rows_per_pass"],
        "gradient_accumulation_steps": workload.rows // job["rows_per_pass"],
        "num_generations": workload.samples,
        "max_completion_length": workload.new_tokens,
        "temperature": 1.0,
        "beta": 0.0,
        "optim": "adamw_torch_fused",
        "learning_rate": job["lr"],
        "lr_scheduler_type": "constant",
        "max_steps": job["steps"],
        "shuffle_dataset": False,
        "use_transformers_continuous_batching": job["sampler"] == "continuous",
        "transformers_continuous_batching_config": _CACHE_ON_CPU if job["device"] == "cpu" else None,
        "use_vllm": job["sampler"] == "vllm",
        "generation_kwargs": _NO_STOP_TOKEN if job["sampler"] == "vllm" else None,
        "vllm_mode": "colocate",
        "vllm_max_model_length": workload.longest_row(job["steps"]) + 1,
        "vllm_gpu_memory_utilization": job["vllm_memory_share"],
        "vllm_importance_sampling_correction": False,  # It costs a pass, and we make none on fresh samples.
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


if __name__ == "__main__":
    run_job(main)
