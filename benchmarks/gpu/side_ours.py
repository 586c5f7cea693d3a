"""A child process that times ding_llm's GRPO steps, with its built-in engine and the sizes that it picks itself."""

from typing import Any

from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy

from .events import Events, run_job
from .stopwatch import Stopwatch, weight_dtypes
from .workloads import SHAPES, dataset, workload_for


def main(job: dict[str, Any], events: Events) -> None:
    workload = workload_for(job["workload"], job["shape"])
    settings = {
        "model.path": job["model"],
        "model.device": job["device"],
        "rollout.engine": "torch",
        "rollout.prompts_per_step": workload.prompts,
        "rollout.samples_per_prompt": workload.samples,
        "rollout.max_new_tokens": workload.new_tokens,
        "data.shuffle": False,
        "train.lr": job["lr"],
        "out": str(events.folder / "run"),
    }
    cfg = load_config(settings, job["overrides"])
    policy, buffer = LLMPolicy(cfg), mw.experience_buffer(cfg)
    stopwatch = Stopwatch(job["device"], events)

    def end_step(ctx: OnlineRLContext) -> None:
        metrics = ctx.train_output
        stopwatch.end_step(
            trained_rows=len(ctx.train_data["tokens"]) - metrics["skipped_rows"],
            all_tokens=sum(len(rollout.tokens) for rollout in ctx.rollouts),
            grad_norm=metrics["grad_norm"],
            logprob_gap=metrics["logprob_gap"],
            microbatches=metrics["microbatches"],
        )
        events.write("details", **_details(policy))
        stopwatch.start()

    try:
        with task.start(ctx=OnlineRLContext()):
            task.use(mw.problem_fetcher(cfg, dataset(workload, SHAPES[job["shape"]], job["steps"])))
            task.use(mw.rollout_collector(cfg, policy))
            task.use(mw.reward_mapper(cfg, stopwatch.reward))
            task.use(mw.advantage_estimator(cfg))
            task.use(mw.data_pusher(cfg, buffer))
            task.use(mw.offpolicy_data_fetcher(cfg, buffer))
            task.use(mw.trainer(cfg, policy))
            task.use(end_step)
            stopwatch.start()
            task.run(max_step=job["steps"])
    finally:
        policy.close()


def _details(policy: LLMPolicy) -> dict[str, Any]:
    """With the sizes that the run chose, as a checkpoint would record them."""
    return {"weights": weight_dtypes(policy.model), **policy.state_dict()["sizes"], **policy.gpu_parts}


if __name__ == "__main__":
    run_job(main)
