"""Every config key, with its type, default and meaning."""

import os
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _names(value: Any) -> Any:
    return [each.strip(" '\"") for each in value.strip("[]").split(",")] if isinstance(value, str) else value


_Number = Annotated[float, BeforeValidator(_not_a_flag)]
_Whole = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)]
_Count = Annotated[_Whole, Field(ge=1)]
_Positive = Annotated[_Number, Field(gt=0)]
_Weight = Annotated[_Number, Field(ge=0)]
_Decay = Annotated[_Number, Field(ge=0, lt=1)]
_Path = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)
]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class ModelConfig(Section):
    path: _Path | None = None
    """Hub id or folder of a transformers causal LM, or of a LoRA adapter to go on training."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """`cpu`, `cuda` or `cuda:N`; `auto` takes CUDA where there is one."""
    autocast: bool = True
    """Compute in bf16 on a GPU that has it. The weights are fp32 either way."""
    fast_path: bool = True
    """Share prefixes, chunk the logits and skip rows without gradient. False runs the plain twin of each."""


class DataConfig(Section):
    path: _Path | None = None
    """JSONL file of problems; for `sft` and `cpt`, of examples; for `dpo`, of pairs."""
    expert_path: _Path | None = None
    """JSONL file of examples for `mix` and `mix_chord`, laid out as for `sft`."""
    prompt_key: str | None = None
    """Column of prompts: strings or message lists. Guessed when unambiguous."""
    answer_key: str | None = None
    """Column of answers for built-in rewards, or of replies for `sft`. Guessed when unambiguous."""
    epochs: _Count | None = None
    """Passes over the data. With neither this nor `train.steps`, `ding-llm train` makes one."""
    shuffle: bool = True
    """Draw the rows in a new seeded order each epoch."""
    use_chat_template: bool = True
    """Make a string prompt a user turn, if the tokenizer has a chat template."""
    system_prompt: str | None = None
    """System message for prompts that have none."""
    max_prompt_tokens: _Count | None = None
    """Drop and count longer prompts. Unset, a prompt that fills the model's context is an error."""
    max_tokens: _Count | None = None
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
    kl_coef: _Weight = 0.0
    """Weight of the KL loss to the starting model. No reference model is loaded unless something needs it."""
    kl_estimator: str = "k2"
    """For the KL loss: `k1`, `k2`, `k3`, `low_var_kl`, `abs`, `corrected_k3` or `none`."""
    kl_penalty_coef: _Weight = 0.0
    """Weight of the KL that is taken from each token's reward, for advantages that the trainer computes."""
    kl_penalty_estimator: str = "k1"
    """For the KL penalty; the same choice as `algorithm.kl_estimator`."""
    kl_target: _Positive | None = None
    """Adapt `algorithm.kl_penalty_coef` so as to hold the KL per token here."""
    kl_horizon_samples: _Count = 10_000
    """Samples over which an adaptive coefficient changes by at most about 20%."""
    implicit_kl_coef: _Weight = 0.0
    """Weight of the summed k3 KL that `reward_mapper` takes from each reply's reward."""
    max_refills: _Whole | None = None
    """Extra rounds of sampling in a step, to replace groups with equal rewards. Unset: 4 for `dapo`, else 0."""
    overlong_buffer_tokens: _Whole | None = None
    """A reply that runs into these last tokens of its limit loses reward. Unset: a fifth for `dapo`, else 0."""
    overlong_penalty: _Weight = 1.0
    """The reward that a reply at the limit loses."""
    expert_data_ratio: Annotated[_Decay, Field(gt=0)] = 0.5
    """Share of a batch's rows that come from `data.expert_path`."""
    teacher_path: _Path | None = None
    """Hub id or folder of the model to distil from. It needs the policy's vocabulary."""


class CriticConfig(Section):
    path: _Path | None = None
    """Causal LM that the critic starts from. Unset: `model.path`."""
    lr: _Weight = 1e-5
    """The critic's peak learning rate. Its other optimizer settings are those of `train`."""
    cliprange_value: _Positive = 0.5
    """How far a value may move from its old one, on one batch, before the value loss clips it."""


class LoraConfig(Section):
    rank: _Count | None = None
    """Train a LoRA adapter of this rank, and not the weights. It wants 10 to 30 times their `train.lr`."""
    alpha: _Positive | None = None
    """The adapter's output is scaled by alpha / rank. Unset: twice the rank."""
    target_modules: Annotated[list[str], BeforeValidator(_names), Field(min_length=1)] | None = None
    """Names of the layers to adapt, such as `q_proj,v_proj`. Unset: every linear layer but the output."""
    save: Literal["adapter", "merged"] = "adapter"
    """Save the adapter alone, or a whole model with the adapter merged in."""


class RolloutConfig(Section):
    engine: Literal["torch"] = "torch"
    """What samples the replies."""
    prompts_per_step: _Count = 8
    """Problems drawn in each step."""
    samples_per_prompt: _Count = 8
    """Replies to each problem: the size of a group."""
    max_new_tokens: _Count = 256
    """Limit on a reply. The model's context may cut it sooner."""
    temperature: _Positive = 1.0
    """Divides the logits, in the sampler and the learner alike."""
    on_truncation: Literal["score", "zero", "drop"] = "score"
    """A reply cut by a limit is scored as it stands (`score`), given reward 0 (`zero`) or left unscored (`drop`)."""
    max_concurrent_samples: _Count = 128
    """Replies that the engine decodes at a time; the rest wait."""


class BufferConfig(Section):
    capacity_groups: _Count = 10_000
    """Groups that the queue can hold."""


class TrainConfig(Section):
    steps: _Count | None = None
    """Iterations of the loop. The run ends here or after `data.epochs`, whichever comes first."""
    lr: _Weight = 5e-6
    """AdamW's peak learning rate."""
    betas: tuple[_Decay, _Decay] = (0.9, 0.999)
    """AdamW's moment decays."""
    weight_decay: _Weight = 0.0
    """AdamW's weight decay, on matrices only."""
    max_grad_norm: _Positive | None = 1.0
    """Clip the gradient to this norm; null for no clipping."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate after warm-up; `linear` and `cosine` fall toward 0 at the end of the run."""
    warmup_steps: _Whole = 0
    """Steps over which the learning rate rises to its peak."""
    tokens_per_microbatch: _Count | None = None
    """Tokens in one forward and backward pass; a longer row runs alone. Unset: 640 on a CPU, 4096 on CUDA."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    epochs_per_batch: _Count = 1
    """Passes over each batch."""
    minibatches: _Count = 1
    """Optimizer steps in each pass over a batch, each on its own share of the groups."""
    groups_per_batch: _Count | None = None
    """Groups that `offpolicy_data_fetcher` takes. Unset: all that are waiting."""
    rows_per_batch: _Count = 32
    """Examples or pairs in each step of offline training."""
    batches_per_step: _Count = 1
    """Most batches that `OffPolicyLearner` trains on in one step."""


class EvalConfig(Section):
    path: _Path | None = None
    """JSONL file of held-out rows, with the columns of `data.path`."""
    every: _Count | None = None
    """Optimizer steps between evaluations. There is always one at the start and one at the end."""
    max_problems: _Count | None = None
    """Use only the first so many rows."""
    samples_per_prompt: _Whole = 1
    """Sampled replies to each problem. At 0 the greedy reply gives the score."""
    greedy: bool = True
    """Also score one greedy reply to each problem."""
    stop_value: _Number | None = None
    """End the run once the score reaches this."""


class CheckpointConfig(Section):
    every: _Count | None = None
    """Optimizer steps between checkpoints. There is always one at the end."""


class Config(Section):
    model: ModelConfig = Field(default_factory=ModelConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    reward: str | None = None
    """A built-in reward's name, or `file.py:function`. Unset: `numeric`, if the algorithm needs a reward."""
    algorithm: AlgorithmConfig = Field(default_factory=AlgorithmConfig)
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    buffer: BufferConfig = Field(default_factory=BufferConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    critic: CriticConfig = Field(default_factory=CriticConfig)
    lora: LoraConfig = Field(default_factory=LoraConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    seed: _Whole = 0
    """Decides the order of problems and every sample."""
    out: _Path = Field(default_factory=lambda: f"runs/{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}")
    """The run folder. One that holds an earlier run is refused. Unset: `runs/<date>-<time>-<process>`."""
    version: Literal[1] = 1
    """Format version of the config, and of the run folder that holds it."""


def all_keys(section: type[Section] = Config, prefix: str = "") -> dict[str, Any]:
    """Each dotted key, with its pydantic field."""
    keys: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            keys |= all_keys(field.annotation, f"{prefix}{name}.")
        else:
            keys[prefix + name] = field
    return keys
