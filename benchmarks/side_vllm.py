"""vLLM's side of the sampling race: its own API, in this process, with token ids in and log-probs out."""

from turns import Turns
from vllm import LLM, SamplingParams

from ding_llm.rollout.vllm.settings import local_folder

turns = Turns()
job = turns.job
longest = max(len(prompt) for prompts in job["prompt_ids"] for prompt in prompts) + job["new_tokens"]
# It shares only whole blocks of a prompt, and 32 is the smallest on a CPU.
on_cpu = {"block_size": 32, "dtype": "float32", "kv_cache_memory_bytes": 1 << 30}
on_gpu = {"dtype": "bfloat16", "gpu_memory_utilization": 0.4}
llm = LLM(
    local_folder(job["model"]), max_model_len=longest, generation_config="vllm", **on_gpu if turns.on_gpu else on_cpu
)
settings = SamplingParams(
    n=job["samples"], max_tokens=job["new_tokens"], logprobs=0, stop_token_ids=job["stop_ids"], detokenize=False
)
for prompts in job["prompt_ids"]:
    llm.reset_prefix_cache()  # As after a weight update.
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)
    turns.tokens = sum(len(reply.token_ids) for result in results for reply in result.outputs)
    turns.end_step()
