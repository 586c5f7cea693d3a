"""Every config key, with its type, default and meaning."""

import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from datetime import datetime
from operator import attrgetter
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, PrivateAttr, Tag, model_validator
from pydantic.fields import FieldInfo

from ding_llm.scrub import holds_args, learn_variable, scrubbed


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def split_names(value: Any) -> Any:
    """Takes `a,b` and `[a, b]`, as typed on a command line, for a list."""
    if not isinstance(value, str):
        return value
    return [name.strip(" '\"") for name in value.strip("[]").split(",")]


def _entry_from_name(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


def _or_else(neutral: Any, *spellings: Any) -> BeforeValidator:
    """Takes other programs' ways to turn a key off for ours."""
    return BeforeValidator(lambda value: neutral if value in spellings else value)


def _as_strings(value: Any) -> Any:
    """Takes one string, which may hold commas, for a list of it."""
    if value is None or value == "":
        return []
    return [value] if isinstance(value, str) else value


def _as_command(value: Any) -> Any:
    """Takes a command line for a list of arguments."""
    if isinstance(value, str):
        return shlex.split(value)
    if isinstance(value, list | tuple):
        return [str(item) if type(item) in (int, float) else _path_to_text(item) for item in value]
    return value


def _path_to_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


_Number = Annotated[float, BeforeValidator(_not_a_flag)]
Whole = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)]
Count = Annotated[Whole, Field(ge=1)]
_Positive = Annotated[_Number, Field(gt=0)]
Weight = Annotated[_Number, Field(ge=0)]
_Decay = Annotated[_Number, Field(ge=0, lt=1)]
_Names = Annotated[list[str], BeforeValidator(split_names)]
PathText = Annotated[str, Field(min_length=1), BeforeValidator(_path_to_text)]
TopP = Annotated[_Positive, Field(le=1), _or_else(1.0, None)]
TopK = Annotated[Whole, _or_else(0, None, -1, "-1")]
MinP = Annotated[Weight, Field(le=1), _or_else(0.0, None)]
Stop = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_strings)]
ThinkingTokens = Annotated[Whole | None, _or_else(None, -1, "-1")]

NEUTRAL_SAMPLING = {
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "typical_p": 1,
    "min_tokens": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "do_sample": True,
    "logprobs": 0,
}
"""Other programs' sampling options that this one lacks, each with the value at which it changes nothing."""


Place: TypeAlias = tuple[str | int, ...]
"""The keys and list indices that lead to a value in a config."""


class Reference(NamedTuple):
    """A value that was given through `${env:NAME}`."""

    text: str
    """As it was typed."""
    value: Any


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """The fields as they are printed, without secrets."""
        for name, value in super().__repr_args__():
            if holds_args(name) or name == "tools" or isinstance(value, str):
                yield name, scrubbed({name: value})[name]
            else:
                yield name, value


class SamplingSection(Section):
    @model_validator(mode="before")
    @classmethod
    def _without_neutral_options(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        neutral = {name for name, value in NEUTRAL_SAMPLING.items() if values.get(name) in (None, value)}
        return {name: value for name, value in values.items() if name not in neutral}


class ModelConfig(Section):
    path: PathText | None = None
    """Hub id or folder of a transformers causal LM or multimodal model, or of a LoRA adapter to go on training."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """`cpu`, `cuda` or `cuda:N`; `auto` takes CUDA where there is one."""
    autocast: bool = True
    """Compute in bf16 on a GPU that has it. The weights that train are fp32 either way."""
    fast_path: bool = True
    """Share prefixes, chunk the logits and skip rows without gradient. False runs the reference implementation."""
    kernels: Literal["auto", "triton", "torch"] = "auto"
    """What computes attention. `auto` takes `triton` on CUDA. On a CPU, `triton` needs TRITON_INTERPRET=1."""
    compile: bool | None = None
    """Compile the layers and the head with `torch.compile`. Unset: on CUDA."""
    train_vision: bool = False
    """Also train what a multimodal model has beside its text model: the vision tower and its projection."""
    frozen_dtype: Literal["auto", "float32", "bfloat16", "nf4"] = "auto"
    """How a LoRA base, the reference and the teacher are held. `auto` takes `bfloat16` where the run computes in it."""


class OperatorConfig(Section):
    name: str
    """A built-in's name, or `file.py:Class`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the operator."""


class RewardEntry(Section):
    """One part of a weighted sum."""

    name: str
    """A built-in's name, or `file.py:function`."""
    weight: _Number = 1.0
    """Its factor in the sum."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Further keyword arguments of the function."""


_Reward = Annotated[
    Annotated[str, Tag("text")]
    | Annotated[list[Annotated[RewardEntry, BeforeValidator(_entry_from_name)]], Field(min_length=1), Tag("list")],
    Discriminator(lambda value: "text" if isinstance(value, str) else "list"),
]


ROW_READERS = ("env", "agent", "workflow")
"""The keys that name code which gets each row, and may make its own prompt of that."""


class WorkflowEntry(Section):
    """How problems are attempted. With none of these, each gets one reply."""

    env: str | None = None
    """A gymnasium id, `file.py:Class`, `openenv:URL`, `textarena:ID`, `gem:ID` or `reasoning_gym:NAME`."""
    env_args: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the environment."""
    tools: Annotated[list[str | dict[str, Any]], BeforeValidator(split_names)] = Field(default_factory=list)
    """What the model may call: `file.py:function`, {schema, handler}, an MCP server's URL, or {mcp: {command, ...}}."""
    agent: str | None = None
    """`file.py:function` that calls a chat API. Its argument has `base_url`, `api_key` and `problem`."""
    agent_command: Annotated[list[str], BeforeValidator(_as_command)] | None = None
    """A program that calls a chat API, as a list of arguments. Its variables have the URL and the key."""
    workflow: str | None = None
    """`single_turn`, `env`, `tools`, `agent`, or your own async `file.py:function`. Unset: by the keys above."""
    workflow_args: dict[str, Any] = Field(default_factory=dict)
    """Arguments of your own workflow."""

    @property
    def reads_rows(self) -> bool:
        return any(getattr(self, key) for key in ROW_READERS)

    def workflow_settings(self) -> dict[str, Any]:
        """Those of the keys above that are set."""
        values = {key: getattr(self, key) for key in WorkflowEntry.model_fields}
        return {key: value for key, value in values.items() if value}


class TasksetEntry(WorkflowEntry):
    """One of several sets of problems. What it leaves unset comes from `data`."""

    path: PathText | None = None
    """Unset, the problems are reset seeds of its `env`."""
    seeds: Count | None = None
    name: str | None = None
    """What its metrics are called. Unset: after its path or environment."""
    split: str | None = None
    subset: str | None = None
    encoding: str | None = None
    prompt_key: str | None = None
    answer_key: str | None = None
    image_key: str | None = None
    system_prompt: str | None = None
    reward: _Reward | None = None
    """The reward of this set's problems, in place of `reward`."""
    selector: str | None = None
    feature_keys: _Names | None = None
    selector_args: dict[str, Any] | None = None


class CurationConfig(Section):
    operators: list[OperatorConfig] = Field(default_factory=list)
    """Data-Juicer operators to run on the problems before training: a list of {name, args}."""
    config_path: PathText | None = None
    """A Data-Juicer YAML file, whose `process` list is run instead."""
    target_fields: _Names = Field(default_factory=list)
    """The text columns that the operators work on. Unset: the prompt's."""
    priority_weights: dict[str, float] = Field(default_factory=dict)
    """Weights of `quality`, `difficulty` and `usage_frequency` in a problem's priority."""
    top_k: Annotated[int, Field(ge=-1)] = -1
    """Keep this many problems, of the highest priority; -1 keeps all."""
    num_process: Count = 4
    """Processes for Data-Juicer, on large data."""


class DataConfig(Section):
    path: PathText | None = None
    """File, folder, Hub id or database URL of the problems; for `sft` and `cpt`, of examples; for `dpo`, of pairs."""
    split: str | None = None
    """The split of a folder or Hub id, a slice, or both: `train[:100]`, `train[:10%]`. Unset: `train`."""
    subset: str | None = None
    """The subset of a folder or Hub id, the sheet of an .xlsx file, or the table of a database."""
    encoding: str | None = None
    """The encoding of text files that are not Unicode, such as `cp1252`. Unset: UTF-8, or UTF-16 with its mark."""
    seeds: Count = 10_000
    """With `env` and no `data.path`, the problems are this many reset seeds, from 0."""
    tasksets: list[TasksetEntry] = Field(default_factory=list)
    """Several sets in place of `data.path`: a list of {path, name, reward, env, tools, agent, keys of `data`, ...}."""
    rollouts_path: PathText | None = None
    """Train on stored rollouts rather than sample: a run folder, a JSONL file or a database URL."""
    expert_path: PathText | None = None
    """Examples for `mix` and `mix_chord`, laid out as for `sft`."""
    pipeline: CurationConfig = Field(default_factory=CurationConfig)
    selector: str | None = None
    """`sequential`, `shuffle`, `random`, `offline_easy2hard` or `difficulty_based`. Unset: by `data.shuffle`."""
    feature_keys: _Names = Field(default_factory=list)
    """The selector's columns; for `difficulty_based`, the pass rates of a weak and of a strong model."""
    selector_args: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the selector."""
    prompt_key: str | None = None
    """Column of prompts: strings or message lists. Guessed when unambiguous."""
    answer_key: str | None = None
    """Column of answers for built-in rewards, or of replies for `sft`. Guessed when unambiguous."""
    image_key: str | None = None
    """Column of images (paths, bytes or PIL images; one or a list), or `none`. Guessed if named `image` or `images`."""
    image_processor_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Settings of the model's image processor, such as `size`, which decide how many tokens an image takes."""
    chosen_key: str | None = None
    """For `dpo`: column of the preferred replies. Unset: `chosen`."""
    rejected_key: str | None = None
    """For `dpo`: column of the other replies. Unset: `rejected`."""
    workflow_key: str | None = None
    """Column that names each row's workflow: a built-in or registered one, or an entry of `workflows`."""
    epochs: Count | None = None
    """Passes over the data. With neither this nor `train.steps`, `ding-llm train` makes one."""
    shuffle: bool = True
    """Draw the rows in a new seeded order each epoch."""
    use_chat_template: bool = True
    """Make a string prompt a user turn, if the tokenizer has a chat template."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables of the chat template, such as `enable_thinking`. A row's own column of that name goes over them."""
    system_prompt: str | None = None
    """System message for prompts that have none."""
    system_prompt_key: str | None = None
    """Column of system messages, which take the place of `data.system_prompt`. Guessed if named `system`."""
    max_prompt_tokens: Count | None = None
    """Drop and count longer prompts. Unset, a prompt that fills the model's context is an error."""
    max_tokens: Count | None = None
    """Cut longer examples and pairs, and count them. Unset: the model's context."""
    train_on: Literal["replies", "last_reply"] = "replies"
    """The assistant turns of a conversation that are trained."""


class AlgorithmConfig(Section):
    name: str = "grpo"
    """The preset, which picks the loss, the advantage function and the kind of data."""
    loss: str | None = None
    """Another loss than the preset's: a built-in's name, or `file.py:name`."""
    loss_args: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the loss, merged over its defaults."""
    advantage: str | None = None
    """Another advantage function than the preset's: a built-in's name, or `file.py:name`."""
    advantage_args: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the advantage function, merged over its defaults."""
    normalizer: _Positive | None = None
    """Divisor of `seq-mean-token-sum-norm`. Unset: `rollout.max_new_tokens`; for `dr_grpo`, times an update's rows."""
    entropy_coef: _Number = 0.0
    """Weight of the entropy bonus."""
    kl_coef: Weight = 0.0
    """Weight of the KL loss to the starting model. No reference model is loaded unless something needs it."""
    kl_estimator: str = "k2"
    """For the KL loss: `k1`, `k2`, `k3`, `low_var_kl`, `abs`, `corrected_k3` or `none`."""
    kl_penalty_coef: Weight = 0.0
    """Weight of the KL that is taken from each token's reward, for advantages that the trainer computes."""
    kl_penalty_estimator: str = "k1"
    """For the KL penalty; the same choice as `algorithm.kl_estimator`."""
    kl_penalty_target: _Positive | None = None
    """Adapt `algorithm.kl_penalty_coef` so as to hold the KL per token here."""
    kl_penalty_horizon_samples: Count = 10_000
    """Samples over which an adaptive coefficient changes by at most about 20%."""
    implicit_kl_coef: Weight = 0.0
    """Weight of the summed k3 KL that `reward_mapper` takes from each reply's reward."""
    importance_correction: bool | None = None
    """Weigh tokens by learner / sampler, and clip against the learner. Unset: fresh ones, and stale ones if async."""
    importance_cap: Annotated[_Number, Field(ge=1)] = 2.0
    """Upper limit of those weights."""
    max_refills: Whole | None = None
    """Extra rounds of sampling in a step, to replace groups with equal rewards. Unset: 4 for `dapo`, else 0."""
    overlong_buffer_tokens: Whole | None = None
    """A reply that runs into these last tokens of its limit loses reward. Unset: a fifth for `dapo`, else 0."""
    overlong_penalty: Weight = 1.0
    """The reward that a reply at the limit loses."""
    expert_data_ratio: Annotated[_Decay, Field(gt=0)] = 0.5
    """Share of a batch's episodes that come from `data.expert_path`."""
    teacher_path: PathText | None = None
    """Hub id or folder of the model to distil from. It needs the policy's vocabulary."""
    teacher_hint: Annotated[str, Field(min_length=1)] | None = None
    """A column, or a text with `{column}`s, that only the teacher sees. Without a path, the policy is that teacher."""


class CriticConfig(Section):
    path: PathText | None = None
    """Causal LM that the critic starts from. Unset: `model.path`."""
    lr: Weight = 1e-5
    """The critic's peak learning rate. Its other optimizer settings are those of `train`."""
    cliprange_value: _Positive = 0.5
    """How far a value may move from its old one, on one batch, before the value loss clips it."""


class LoraConfig(Section):
    rank: Count | None = None
    """Train a LoRA adapter of this rank, and not the weights. It wants 10 to 30 times their `train.lr`."""
    alpha: _Positive | None = None
    """The adapter's output is scaled by alpha / rank. Unset: twice the rank."""
    target_modules: Annotated[_Names, Field(min_length=1)] | None = None
    """The layers to adapt, such as `q_proj,v_proj`. Unset: every linear one but the output, routers and experts."""
    save: Literal["adapter", "merged"] = "adapter"
    """Save the adapter alone, or a whole model with the adapter merged in."""


class RolloutConfig(SamplingSection):
    engine: Literal["auto", "torch", "vllm"] = "auto"
    """What samples the replies. `auto` takes vLLM on a GPU, if installed, where the built-in's graphs do not serve."""
    prompts_per_step: Count = 8
    """Problems drawn in each step."""
    samples_per_prompt: Count = 8
    """Replies to each problem: the size of a group."""
    max_new_tokens: Count = 256
    """Limit on a reply. The model's context may cut it sooner."""
    temperature: _Positive = 1.0
    """Divides the logits, in the sampler and the learner alike."""
    top_p: TopP = 1.0
    """Sample from the fewest tokens that have this much probability. The learner scores the same set."""
    top_k: TopK = 0
    """Sample from this many of the likeliest tokens. At 0 or -1 from all, or with `top_p` or `min_p` from 256."""
    min_p: MinP = 0.0
    """Sample from the tokens that have at least this share of the likeliest one's probability."""
    stop: Stop = Field(default_factory=list)
    """Strings that end a reply. The string stays in the reply, and is trained."""
    thinking_tokens: ThinkingTokens = None
    """Close a reply's reasoning once it has this many tokens. The closing is not trained. Unset: no limit."""
    on_truncation: Literal["score", "zero", "drop"] = "score"
    """What a limit has cut is scored as it stands (`score`), given 0 (`zero`) or left unscored (`drop`)."""
    max_concurrent_samples: Count | None = None
    """Replies that the engine decodes at a time; the rest wait. Unset: 128 on a CPU, by the free memory on a GPU."""
    max_turns: Count = 20
    """Replies in an episode."""
    max_episode_tokens: Count | None = None
    """Limit on what the model has in view in an episode, its reply included. Unset: the model's context."""
    episode_timeout_s: _Positive | None = None
    """Seconds after which an episode is truncated, its waits for the engine included."""
    step_timeout_s: _Positive = 60.0
    """Seconds after which a reset, a step or a tool call has failed, or a workflow or agent between two replies."""
    max_concurrent_episodes: Count = 256
    """Episodes under way at a time, each with its environment and its KV cache."""
    agent_sampling: bool = False
    """Let an agent's calls set their temperature, top-p, top-k, min-p and thinking budget."""
    agent_history: Literal["sampled", "template"] = "sampled"
    """The model sees its earlier replies to an agent as it sampled them, or as the chat template shows those sent."""
    isolate_random: bool = True
    """Give each episode its own stream of the global `random` and `numpy.random`. Calls that draw then take turns."""
    repeatable: bool = False
    """Wait for the steps under way before sampling on, and keep their random streams apart, even if they are slow."""
    env_steps_per_collect: Count | None = None
    """`StepCollector` plays further rounds until it has this many replies. Unset: one round."""


class VllmConfig(Section):
    tensor_parallel_size: Count = 1
    """GPUs that one engine is split over. Beside ranks, 1 grows to what a step needs, unless its memory is set."""
    gpu_memory_utilization: Annotated[_Positive, Field(le=1)] | None = None
    """Share of each GPU's memory that the engine takes. Unset: what the learner and reward models leave."""
    kv_cache_gb: _Positive | None = None
    """Size of the KV cache, in place of that share. Unset on a CPU: 1."""
    max_context_tokens: Count | None = None
    """Longest prompt and reply that the engine plans for. Unset: the model's context, if the KV cache holds it."""
    sleep: bool | None = None
    """Give the GPU's memory back while the learner trains. Unset: if they share it."""
    timeout_s: _Positive = 1800.0
    """Seconds after which vLLM's start, or any later call of it, has failed."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Further arguments of vLLM's engine."""


class DistributedConfig(Section):
    collectors: Whole = 0
    """Processes that sample and score, beside the learner. At 0, one process does both."""
    learners: Count = 1
    """Ranks that the model and optimizer are sharded over."""
    evaluator: bool = False
    """Evaluate in a process of its own, so that the learner need not wait."""
    max_staleness: Whole = 0
    """Batches that the learner may be ahead of the weights that sampled its data. At 0, the roles take turns."""
    address: str | None = None
    """The Ray cluster to join, such as `auto` or `host:6379`. Unset, Ray starts on this machine."""
    gpus_per_collector: Weight | None = None
    """GPUs that Ray reserves for a collector or the evaluator. Unset: any that `vllm.tensor_parallel_size` needs."""
    gpus_per_learner: Weight | None = None
    """GPUs that Ray reserves for a rank of the learner. Unset: 1, if there are GPUs."""
    max_restarts: Whole = 3
    """How often a run may replace a collector that died."""
    timeout_s: _Positive = 3600.0
    """Seconds for which a process waits for a living peer before the run fails."""


class ReplayConfig(Section):
    enable: bool = False
    """Hand groups out more than once: from a queue by priority, from SQL the least used first."""
    priority_fn: str = "linear_decay"
    """For a queue: `linear_decay`, `decay_limit_randomization` or `file.py:Class`."""
    priority_fn_args: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the priority function."""
    reuse_cooldown_time: Weight | None = 0.0
    """Seconds until a used group returns to a queue; null for never. Only 0 and null repeat exactly."""


class BufferConfig(Section):
    storage_type: Literal["queue", "sql"] = "queue"
    """Where groups wait: in memory, or in a database."""
    path: PathText | None = None
    """For `sql`, the URL; unset, SQLite in the run folder. For `queue`, a URL or JSONL file that gets a copy."""
    name: str = "experiences"
    """The SQL table."""
    capacity_groups: Count = 10_000
    """Groups that a queue can hold. With replay, the lowest priorities then make room."""
    max_staleness: Whole | None = None
    """Drop and count groups that were sampled over this many batches ago."""
    lease_seconds: _Positive = 60.0
    """For `sql`: how soon the batch of a process that died is offered again."""
    wait_for_rewards: bool = False
    """For `sql`: hold back the groups of other writers until each of their rows has a reward."""
    max_retry_times: Count = 3
    """For `sql`: tries of a transaction that fails, as on a locked or lost database."""
    max_retry_interval: Weight = 1.0
    """For `sql`: seconds between those tries."""
    replay: ReplayConfig = Field(default_factory=ReplayConfig)
    operators: list[OperatorConfig] = Field(default_factory=list)
    """Filters and mappers for scored replies, ahead of the advantages: a list of {name, args}."""
    input_save_path: PathText | None = None
    """A JSONL file or database URL that gets the replies as they were before the operators."""


OPTIMIZERS = ("adamw", "adamw_8bit", "muon", "sgd")
"""The built-in values of `train.optimizer`."""


class TrainConfig(Section):
    steps: Count | None = None
    """Iterations of the loop. The run ends here or after `data.epochs`, whichever comes first."""
    optimizer: Annotated[str, Field(min_length=1)] = "adamw"
    """`adamw`, `adamw_8bit`, `muon`, `sgd`, or your own class or function: `file.py:name`, `torch.optim.RMSprop`."""
    optimizer_args: dict[str, Any] = Field(default_factory=dict)
    """Further arguments of the optimizer, such as `eps` or `momentum`."""
    lr: Weight = 5e-6
    """The peak learning rate."""
    betas: tuple[_Decay, _Decay] = (0.9, 0.999)
    """AdamW's moment decays. Under `muon`, those of the weights that it leaves to AdamW."""
    weight_decay: Weight = 0.0
    """The weight decay of a built-in optimizer, on matrices only."""
    max_grad_norm: _Positive | None = 1.0
    """Clip the gradient to this norm; null for no clipping."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate after warm-up; `linear` and `cosine` fall toward 0 at the end of the run."""
    warmup_steps: Whole = 0
    """Steps over which the learning rate rises to its peak."""
    warmup_ratio: Annotated[Weight, Field(le=1)] = 0.0
    """The same as a share of the run's steps, rounded up."""
    tokens_per_microbatch: Count | None = None
    """Tokens in one forward and backward pass; a longer row runs alone. Unset: 576, or on a GPU by the free memory."""
    balance_coef: Weight | None = None
    """Weight of a mixture of experts' balancing loss, while its router trains; 0 for none. Unset: the model's own."""
    max_nonfinite_steps: Count = 5
    """The run stops after this many updates in a row whose gradient was not finite."""
    activation_checkpointing: bool | None = None
    """Recompute each layer in the backward pass, to save memory. Unset: where memory would not suffice without."""
    epochs_per_batch: Count = 1
    """Passes over each batch."""
    minibatches: Count = 1
    """Optimizer steps in each pass over a batch, each on its own share of the groups."""
    groups_per_batch: Count | None = None
    """Groups that `offpolicy_data_fetcher` takes. Unset: all that wait; with replay, as many as a step collects."""
    rows_per_batch: Count = 32
    """Examples or pairs in each step of offline training."""
    batches_per_step: Count = 1
    """Most batches that `OffPolicyLearner` trains on in one step."""


class EvalConfig(SamplingSection):
    path: PathText | None = None
    """File, folder or Hub id of held-out rows, with the columns of `data.path`."""
    split: str | None = None
    """Its split; unset, `test`. Without `eval.path`, this split of `data.path`."""
    subset: str | None = None
    """Its subset. Without `eval.path`, `data.subset`."""
    seeds: Count | None = None
    """With `env` and no rows, evaluate on this many held-out reset seeds."""
    sets: list[TasksetEntry] = Field(default_factory=list)
    """Several held-out sets, each laid out as in `data.tasksets`. The score is the mean of their means."""
    every: Count | None = None
    """Optimizer steps between evaluations. There is always one at the start and one at the end."""
    max_problems: Count | None = None
    """Use only the first this many rows."""
    samples_per_prompt: Whole = 1
    """Sampled replies to each problem. At 0 the greedy reply gives the score."""
    temperature: Weight | None = None
    """That of the sampled replies. Unset: `rollout.temperature`."""
    top_p: TopP | None = None
    """Their top-p. Unset: `rollout.top_p`."""
    top_k: TopK | None = None
    """Their top-k. Unset: `rollout.top_k`."""
    min_p: MinP | None = None
    """Their min-p. Unset: `rollout.min_p`."""
    max_new_tokens: Count | None = None
    """Limit on a reply, sampled or greedy. Unset: `rollout.max_new_tokens`."""
    seed: Whole = 0
    """Decides the evaluation's samples. It does not follow `seed`, so that runs are compared on the same draws."""
    greedy: bool = True
    """Also score one greedy reply to each problem."""
    pass_threshold: _Number = 1.0
    """For pass@k, the reward from which a reply counts as right."""
    stop_value: _Number | None = None
    """End the run once the score reaches this. Offline, the score is minus the loss."""


class CheckpointConfig(Section):
    every: Count | None = None
    """Optimizer steps between checkpoints. There is always one at the end, and before a stop."""
    keep: Count | None = None
    """How many of those to keep, beside the final one. Unset: all."""
    every_minutes: _Positive | None = 30.0
    """Minutes after the last checkpoint at which another is saved. The newest two of these are kept; null for none."""
    allow_changes: _Names = Field(default_factory=list)
    """Keys that may differ from the checkpoint's when a run resumes, such as [train.lr]."""


class LogConfig(Section):
    rollouts_every: Whole = 1
    """Write the replies of every this many steps to rollouts.jsonl. At 0, none."""


class WandbConfig(Section):
    enable: bool = False
    """Also log to Weights & Biases: the metrics, the evaluations, the config and some replies."""
    project: str | None = None
    """Its project. Unset: `WANDB_PROJECT`, or else `ding_llm`."""
    entity: str | None = None
    """The user or team that owns the project. Unset: `WANDB_ENTITY`, or else that of the login."""
    name: str | None = None
    """The run's name there. Unset: `WANDB_NAME`, or else the name of `out`."""
    mode: Literal["online", "offline"] | None = None
    """`offline` needs no login, and keeps the run in `out` for `wandb sync`. Unset: `WANDB_MODE`, or else `online`."""
    replies_every: Whole = 10
    """Steps between tables of replies. At 0, no prompt or reply is sent."""


class Config(WorkflowEntry):
    model: ModelConfig = Field(default_factory=ModelConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    workflows: dict[str, WorkflowEntry] = Field(default_factory=dict)
    """Names for `data.workflow_key`, each with its {env, tools, agent, workflow, ...}."""
    reward: _Reward | None = None
    """A built-in's name, `file.py:function`, or a list of {name, weight, args}. Unset: `numeric`, or the env's."""
    reward_workers: Whole | None = None
    """Processes that score, and that are killed at a deadline. Unset: 1 where a deadline needs one, else none."""
    reward_timeout_s: _Positive | None = None
    """Seconds allowed for each completion. Unset: 30 in a worker process; 10 for `math_verify`."""
    reward_concurrency: Count | None = None
    """Judge requests or async rewards' replies under way at once. Unset: 16 in each process."""
    max_failed_steps: Count = 3
    """The run stops after this many steps in a row with a large log-prob gap, or 9 in 10 rewards or episodes failed."""
    algorithm: AlgorithmConfig = Field(default_factory=AlgorithmConfig)
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    vllm: VllmConfig = Field(default_factory=VllmConfig)
    distributed: DistributedConfig = Field(default_factory=DistributedConfig)
    buffer: BufferConfig = Field(default_factory=BufferConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    critic: CriticConfig = Field(default_factory=CriticConfig)
    lora: LoraConfig = Field(default_factory=LoraConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    log: LogConfig = Field(default_factory=LogConfig)
    wandb: WandbConfig = Field(default_factory=WandbConfig)
    resume: bool = False
    """Continue the run in `out` from its latest checkpoint, or begin it if there is none yet."""
    seed: Whole = 0
    """Decides the order of problems and every sample of training."""
    out: PathText = Field(default_factory=lambda: f"runs/{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}")
    """The run folder. Unless it is resumed, an earlier run there is refused. Unset: `runs/<date>-<time>-<process>`."""
    version: Literal[1] = 1
    """Format version of the config, and of the run folder that holds it."""
    _references: dict[Place, Reference] = PrivateAttr(default_factory=dict)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Learn the secrets on unpickling, so that a worker keeps them out of its own output."""
        super().__setstate__(state)
        scrubbed(self.model_dump(warnings=False))
        for place, (text, value) in self._references.items():
            learn_variable(place, text, str(value))

    def replace(self, changes: Mapping[str, Any]) -> "Config":
        """A deep copy with other values for some dotted keys: `cfg.replace({"train.steps": 5})`.

        The values are validated. The copy keeps the `references`, and the record of which keys were set.
        """
        copy = self.model_copy(deep=True)
        for key, value in changes.items():
            *parents, name = key.split(".")
            section = copy
            for parent in parents:
                section.model_fields_set.add(parent)
                section = getattr(section, parent)
            setattr(section, name, deepcopy(value))
        return copy

    def value_of(self, key: str) -> Any:
        """The value, or the section, that a dotted key names."""
        return attrgetter(key)(self)

    @property
    def references(self) -> dict[Place, Reference]:
        """Each place where `${env:NAME}` was typed. A config is stored with that text, and not with its value."""
        return self._references

    @property
    def plays_episodes(self) -> bool:
        """Whether it names an environment, tools, an agent or a workflow, for any of its problems."""
        entries = [self, *self.data.tasksets, *self.eval.sets]
        return bool(self.data.workflow_key) or any(
            entry.reads_rows or entry.tools or entry.agent_command for entry in entries
        )

    @property
    def evaluates(self) -> bool:
        """Whether `eval.*` names anything to evaluate on."""
        return bool(self.eval.path or self.eval.split or self.eval.sets or self.eval.seeds)


def all_keys(section: type[Section] = Config, prefix: str = "") -> dict[str, FieldInfo]:
    """Each dotted key, with its pydantic field."""
    keys: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            keys |= all_keys(field.annotation, f"{prefix}{name}.")
        else:
            keys[prefix + name] = field
    return keys


def covers(prefixes: Iterable[str], key: str) -> bool:
    """Whether a dotted key is one of `prefixes`, or lies in a section that is."""
    return any(f"{key}.".startswith(f"{prefix}.") for prefix in prefixes)
