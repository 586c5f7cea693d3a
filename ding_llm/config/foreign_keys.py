"""The config keys of TRL and verl, each with its counterpart here. Error messages and the names page both read this."""

from typing import NamedTuple


class Row(NamedTuple):
    """If it has as many of their keys as of ours, they match in order. A key also stands for all that lie within it."""

    theirs: list[str]
    ours: list[str]
    """Keys, or `key=value`. Empty if there is no counterpart, or if none is needed."""
    note: str
    """In Markdown, with links as from the names page."""


def _rows(prefix: str, *rows: tuple[str, str, str]) -> list[Row]:
    return [Row([prefix + name for name in theirs.split()], ours.split(), note) for theirs, ours, note in rows]


_ONLY_MEMORY = "it counts tokens, and sets only the memory, never the size of an update. Unset, it is chosen for you"
_UPDATES_PER_STEP = "`train.minibatches` × `train.epochs_per_batch`"  # noqa: RUF001
_ESTIMATORS = "write `k1` for `kl`, and `k2` for `mse`"

TRL = _rows(
    "",
    # The model and the data.
    ("model_name_or_path", "model.path", ""),
    ("dataset_name dataset_config dataset_train_split", "data.path data.subset data.split", ""),
    ("dataset_test_split", "eval.split", ""),
    ("datasets", "data.tasksets", "a list of {path, split, subset, ...}"),
    ("dataset_streaming", "", "the rows are read before the run begins"),
    ("shuffle_dataset", "data.shuffle", "on by default"),
    ("max_length", "data.max_tokens", "for SFT and DPO. By default, the limit is the model's context"),
    ("truncation_mode", "", "the start is kept"),
    (
        "chat_template_kwargs",
        "data.chat_template_kwargs",
        "or a [column](../datasets.md#chat-templates-and-system-prompts)",
    ),
    (
        "completion_only_loss assistant_only_loss",
        "",
        "only replies are trained, and `data.train_on` says which. `algorithm.name=cpt` trains every token",
    ),
    (
        "dataset_text_field dataset_kwargs dataset_num_proc remove_unused_columns",
        "",
        "the column is `text`, and all columns are kept",
    ),
    ("chat_template_path eos_token", "", "a script can pass [its own tokenizer](../own-parts.md#your-own-tokenizer)"),
    (
        "model_init_kwargs model_revision trust_remote_code attn_implementation",
        "",
        "`model.path` loads as it was published, and its own code is never run. A script can pass "
        "[a model that it has loaded](../own-parts.md#a-model-that-you-have-loaded)",
    ),
    (
        "dtype cast_lm_head_to_fp32",
        "",
        "trained weights are always fp32. `model.autocast` computes in bf16, and `model.frozen_dtype` is for the "
        "other weights",
    ),
    ("bf16", "model.autocast", "on by default, on a GPU that has bf16"),
    ("fp16", "", "a GPU without bf16 computes in fp32"),
    ("disable_dropout lora_dropout", "", "dropout is always off"),
    # LoRA.
    ("use_peft", "lora.rank", "setting a rank turns LoRA on"),
    ("lora_r lora_target_modules", "lora.rank lora.target_modules", ""),
    ("lora_alpha", "lora.alpha", "twice the rank by default"),
    ("load_in_4bit", "model.frozen_dtype=nf4", "for a LoRA base, the reference and the teacher"),
    (
        "load_in_8bit bnb_4bit_quant_type use_bnb_nested_quant bnb_4bit_quant_storage",
        "",
        "the only quantisation is `model.frozen_dtype=nf4`",
    ),
    (
        "lora_target_parameters lora_modules_to_save lora_task_type use_rslora use_dora",
        "",
        "make such an adapter with peft, and name its folder in `model.path`",
    ),
    # Batch sizes.
    ("num_generations num_generations_eval", "rollout.samples_per_prompt eval.samples_per_prompt", ""),
    (
        "generation_batch_size",
        "rollout.prompts_per_step",
        "it counts prompts, not completions, so divide by `num_generations`",
    ),
    (
        "per_device_train_batch_size",
        "rollout.prompts_per_step train.rows_per_batch",
        "ours count a whole step, so multiply by the GPUs and by `gradient_accumulation_steps`. For SFT and DPO, "
        "that is the second key. For GRPO, divide it by `num_generations` to get the first. The memory is set by "
        "`train.tokens_per_microbatch`",
    ),
    (
        "gradient_accumulation_steps",
        "",
        "none is needed, as the gradient adds up over the whole [batch](../training-loop.md#batch-sizes), which "
        "`rollout.prompts_per_step` sizes, or for SFT and DPO `train.rows_per_batch`",
    ),
    (
        "steps_per_generation",
        "train.minibatches",
        "it counts updates, so divide by `gradient_accumulation_steps`. `rollout.prompts_per_step` counts the "
        "prompts of all of them",
    ),
    ("num_iterations", "train.epochs_per_batch", ""),
    (
        "per_device_eval_batch_size auto_find_batch_size",
        "",
        "none is needed, as `train.tokens_per_microbatch` and `rollout.max_concurrent_samples` follow a GPU's free "
        "memory",
    ),
    # Sampling.
    (
        "max_completion_length",
        "rollout.max_new_tokens",
        "it limits each reply, and is 256 by default. `rollout.max_episode_tokens` limits a whole episode with its "
        "prompt",
    ),
    ("max_tool_calling_iterations", "rollout.max_turns", "it counts the last reply too, so add 1"),
    (
        "temperature top_p top_k min_p",
        "rollout.temperature rollout.top_p rollout.top_k rollout.min_p",
        "the learner scores [the distribution that was sampled](../sampling.md#top-p-top-k-and-min-p)",
    ),
    ("repetition_penalty generation_kwargs vllm_structured_outputs_regex", "", "stop strings are `rollout.stop`"),
    ("mask_truncated_completions", "rollout.on_truncation=drop", "such replies leave the baseline too"),
    ("use_vllm", "rollout.engine=vllm", "on a GPU, it [may be the default](../gpu.md#vllm)"),
    (
        "vllm_mode vllm_server_base_url vllm_server_host vllm_server_port vllm_group_port",
        "distributed.collectors",
        "it counts the processes that sample, and there is no server to start. At 0, vLLM shares the learner's GPU",
    ),
    (
        "vllm_gpu_memory_utilization vllm_tensor_parallel_size vllm_max_model_length vllm_enable_sleep_mode "
        "vllm_server_timeout",
        "vllm.gpu_memory_utilization vllm.tensor_parallel_size vllm.max_context_tokens vllm.sleep vllm.timeout_s",
        "",
    ),
    ("vllm_model_impl", "vllm.args", "it holds vLLM's arguments, such as `model_impl`"),
    (
        "use_transformers_continuous_batching transformers_continuous_batching_config use_transformers_paged "
        "cache_implementation",
        "",
        "none is needed, as the built-in engine always batches continuously, up to `rollout.max_concurrent_samples`",
    ),
    # The loss.
    (
        "loss_type",
        "algorithm.name",
        "the values differ: TRL's `dapo` and `bnpo` are `grpo` here, `nll` is `sft`, and `sigmoid` is `dpo`. Its "
        "`grpo` is `algorithm.loss_args.loss_agg_mode=seq-mean-token-mean`",
    ),
    (
        "beta",
        "algorithm.kl_coef algorithm.loss_args.beta",
        "the first is GRPO's, with the estimator `k2` by default. The second is DPO's",
    ),
    ("use_bias_correction_kl", "algorithm.kl_estimator=corrected_k3", "the ratio is capped at 2. For false, take `k3`"),
    ("epsilon epsilon_high", "algorithm.loss_args.clip_range algorithm.loss_args.clip_range_high", ""),
    ("delta", "algorithm.loss_args.clip_ratio_c", "on by default, at 3"),
    (
        "sapo_temperature_pos sapo_temperature_neg",
        "algorithm.loss_args.tau_pos algorithm.loss_args.tau_neg",
        "with `algorithm.name=sapo`",
    ),
    (
        "importance_sampling_level",
        "algorithm.name=gspo",
        "that is `sequence`, with clip ranges of 3e-4 and 4e-4 by default",
    ),
    (
        "scale_rewards",
        "algorithm.advantage_args.std_cal_level",
        "it takes `group` and `batch`. For `none`, set `algorithm.advantage=opmd`",
    ),
    ("reward_weights", "reward", "each entry of a [weighted sum](../rewards.md#combining-rewards) has a `weight`"),
    (
        "multi_objective_aggregation",
        "algorithm.advantage",
        "by default, rewards are summed, then normalised. For `normalize_then_sum`, name a function that "
        "[reads the reward's parts](../algorithms.md#the-parts-of-a-weighted-reward)",
    ),
    (
        "off_policy_mask_threshold",
        "algorithm.loss_args.delta_sequence_masking",
        "with `algorithm.loss_args.enable_sequence_masking=true`",
    ),
    ("entropy_coef", "algorithm.entropy_coef", "it is aggregated as the loss is"),
    (
        "use_adaptive_entropy entropy_target entropy_coef_min entropy_coef_max entropy_coef_delta top_entropy_quantile",
        "",
        "",
    ),
    (
        "vllm_importance_sampling_correction",
        "algorithm.importance_correction",
        "[on by default](../algorithms.md#importance-correction)",
    ),
    (
        "vllm_importance_sampling_clip_max vllm_importance_sampling_cap",
        "algorithm.importance_cap",
        "it caps each token's weight",
    ),
    (
        "vllm_importance_sampling_mode vllm_importance_sampling_clip_min",
        "",
        "weights are always capped per token, as by `token_truncate`",
    ),
    (
        "label_smoothing",
        "algorithm.loss_args.label_smoothing",
        "it smooths the labels of DPO's sigmoid loss, which is not TRL's `robust`",
    ),
    ("router_aux_loss_coef", "train.balance_coef", "the loss is taken [for each row](losses.md#the-balancing-loss)"),
    (
        "vespo_k_pos vespo_k_neg vespo_lambda_pos vespo_lambda_neg loss_weights ld_alpha f_divergence_type "
        "f_alpha_divergence_coef use_weighting discopop_tau label_smoothing_factor neftune_noise_alpha",
        "",
        "",
    ),
    (
        "sync_ref_model ref_model_mixup_alpha ref_model_sync_steps precompute_ref_log_probs precompute_ref_batch_size",
        "",
        "the reference never changes, and scores each batch as it comes",
    ),
    # The optimizer.
    (
        "optim",
        "train.optimizer",
        "`adamw` stands for `adamw_torch` and its fused form, and `adamw_8bit` for `adamw_bnb_8bit`",
    ),
    ("optim_args", "train.optimizer_args", "a mapping, not a string"),
    ("adam_epsilon", "train.optimizer_args", "there it is `eps`"),
    ("learning_rate", "train.lr", "5e-6 by default"),
    ("lr_scheduler_type", "train.schedule", "`constant` by default, or `linear` or `cosine`. Each may have a warm-up"),
    ("lr_scheduler_kwargs", "", "schedules take no arguments"),
    (
        "warmup_steps",
        "train.warmup_steps train.warmup_ratio",
        f"the first counts steps, not updates, so divide by {_UPDATES_PER_STEP}. A value below 1 is the second",
    ),
    ("adam_beta1 adam_beta2", "train.betas", "a list of both"),
    ("weight_decay max_grad_norm", "train.weight_decay train.max_grad_norm", ""),
    # The run.
    ("max_steps", "train.steps", f"it counts steps, not updates, so divide by {_UPDATES_PER_STEP}"),
    ("num_train_epochs", "data.epochs", "a whole number. With `train.steps` too, the run ends at the first of them"),
    ("output_dir", "out", ""),
    ("seed data_seed", "seed", "it decides the order of the data and every sample"),
    ("save_steps eval_steps", "checkpoint.every eval.every", "a whole number of updates, never a share of the run"),
    ("save_total_limit", "checkpoint.keep", ""),
    ("resume_from_checkpoint", "resume=true", "it goes on from the latest checkpoint in `out`"),
    (
        "save_strategy save_only_model",
        "",
        "a run saves all its state at its end, by the clock, and as `checkpoint.every` says",
    ),
    (
        "eval_strategy eval_on_start eval_delay do_eval",
        "",
        "a run with `eval.path` evaluates at its start, at its end, and as `eval.every` says",
    ),
    (
        "load_best_model_at_end metric_for_best_model greater_is_better",
        "",
        "the model with the best held-out score is always kept, in `checkpoints/eval`",
    ),
    ("report_to", "wandb.enable", "`ding-llm train` always logs to JSONL and TensorBoard"),
    ("run_name", "wandb.name", ""),
    ("ddp_timeout", "distributed.timeout_s", ""),
    ("do_train local_rank", "", "none is needed, as `ding-llm train` starts its own ranks"),
    ("logging_steps logging_strategy logging_first_step", "", "every step is logged"),
    (
        "log_completions num_completions_to_print log_unique_prompts log_completions_hub_repo log_multimodal",
        "",
        "by default every reply is in [`rollouts.jsonl`](stored-formats.md#rollouts), which `ding-llm studio` shows",
    ),
    (
        "push_to_hub hub_model_id hub_strategy hub_token hub_private_repo",
        "",
        "`ding-llm export` writes a folder to upload",
    ),
    # Speed and memory.
    ("gradient_checkpointing", "train.activation_checkpointing", "by default, it is on only where memory is short"),
    ("torch_compile use_cpu", "model.compile model.device=cpu", ""),
    ("fsdp deepspeed", "distributed.learners", "it counts the ranks that FSDP2 shards over. There is no DeepSpeed"),
    (
        "packing packing_strategy eval_packing padding_free pad_to_multiple_of pad_token use_liger_kernel",
        "",
        "none is needed, as `model.fast_path` has [no padding, and chunked logits](benchmarks.md#why-it-is-fast)",
    ),
    (
        "gradient_checkpointing_kwargs activation_offloading fsdp_config ds3_gather_for_generation "
        "torch_empty_cache_steps tf32 dataloader_num_workers dataloader_drop_last ddp_find_unused_parameters "
        "optim_target_modules",
        "",
        "",
    ),
)

VERL = [
    *_rows(
        "data.",
        ("train_files", "data.path", "for several, take `data.tasksets`"),
        ("val_files", "eval.path", "for several, take `eval.sets`"),
        ("train_batch_size gen_batch_size", "rollout.prompts_per_step", "both count prompts"),
        ("val_batch_size", "", "none is needed, as the engine batches by itself"),
        (
            "max_response_length",
            "rollout.max_new_tokens",
            "it limits each reply. `rollout.max_episode_tokens` limits a whole episode with its prompt",
        ),
        (
            "max_prompt_length filter_overlong_prompts",
            "data.max_prompt_tokens",
            "it is the length, and longer prompts are dropped and counted",
        ),
        ("truncation", "", "a prompt is never cut. `data.max_prompt_tokens` drops long ones"),
        ("train_max_samples", "data.split", "a slice such as `train[:100]` takes the first rows, not random ones"),
        ("val_max_samples", "eval.max_problems", "it takes the first rows, not random ones"),
        ("prompt_key image_key shuffle", "data.prompt_key data.image_key data.shuffle", ""),
        ("apply_chat_template_kwargs", "data.chat_template_kwargs", ""),
        ("seed", "seed", "it decides every sample too"),
        ("sampler", "data.selector", "a [selector](../replay-and-curriculum.md) has another interface"),
        (
            "reward_fn_key",
            "",
            "the reward gets the column `data_source`, and each of `data.tasksets` may have its own reward",
        ),
        (
            "return_raw_chat return_raw_input_ids return_full_prompt return_multi_modal_inputs "
            "filter_overlong_prompts_workers dataloader_num_workers",
            "",
            "none is needed",
        ),
        (
            "tokenizer trust_remote_code custom_cls datagen video_key validation_shuffle use_shm image_patch_size "
            "tool_config_path",
            "",
            "",
        ),
    ),
    *_rows(
        "actor_rollout_ref.model.",
        ("path", "model.path", ""),
        ("lora_adapter_path", "model.path", "an adapter's folder names its base model"),
        ("lora_rank", "lora.rank", "for no LoRA, leave it unset"),
        ("lora_alpha", "lora.alpha", "twice the rank by default"),
        ("target_modules", "lora.target_modules", ""),
        (
            "enable_gradient_checkpointing",
            "train.activation_checkpointing",
            "by default, it is on only where memory is short",
        ),
        (
            "use_remove_padding use_fused_kernels use_liger",
            "",
            "none is needed, as `model.fast_path` has no padding, and chunked logits",
        ),
    ),
    *_rows(
        "actor_rollout_ref.actor.",
        (
            "ppo_mini_batch_size",
            "train.minibatches",
            "it counts the updates, not the prompts in one, so set it to `train_batch_size` / `ppo_mini_batch_size`",
        ),
        (
            "ppo_micro_batch_size_per_gpu ppo_micro_batch_size ppo_max_token_len_per_gpu",
            "train.tokens_per_microbatch",
            _ONLY_MEMORY,
        ),
        ("use_dynamic_bsz", "", "none is needed, as micro-batches are always cut by tokens"),
        ("ppo_epochs", "train.epochs_per_batch", ""),
        ("optim.lr optim.betas", "train.lr train.betas", ""),
        ("optim.weight_decay", "train.weight_decay", "0 by default, not 0.01, and on matrices only"),
        ("optim.lr_warmup_steps optim.lr_warmup_steps_ratio", "train.warmup_steps train.warmup_ratio", "set only one"),
        (
            "optim.optimizer optim.optimizer_impl",
            "train.optimizer",
            "a built-in such as `adamw`, or both in one name, such as `torch.optim.RMSprop`",
        ),
        ("optim.override_optimizer_config", "train.optimizer_args", ""),
        ("optim.lr_scheduler_type optim.warmup_style", "train.schedule", "`cosine` falls toward 0"),
        ("grad_clip optim.clip_grad", "train.max_grad_norm", ""),
        (
            "clip_ratio clip_ratio_low clip_ratio_high clip_ratio_c",
            "algorithm.loss_args.clip_range algorithm.loss_args.clip_range_low algorithm.loss_args.clip_range_high "
            "algorithm.loss_args.clip_ratio_c",
            "",
        ),
        (
            "loss_agg_mode",
            "algorithm.loss_args.loss_agg_mode",
            "`seq-mean-token-sum-norm` divides the sum over all tokens by `algorithm.normalizer`",
        ),
        (
            "policy_loss.loss_mode",
            "algorithm.loss",
            "`vanilla` is `ppo` here. See the [other losses](losses.md#losses)",
        ),
        ("entropy_coeff", "algorithm.entropy_coef", ""),
        (
            "use_kl_loss kl_loss_coef",
            "algorithm.kl_coef",
            "it is the weight, and 0 by default. Any other turns the KL loss on",
        ),
        ("kl_loss_type", "algorithm.kl_estimator", f"`k2` by default, not `low_var_kl`; {_ESTIMATORS}"),
        ("freeze_vision_tower", "model.train_vision", "it says the opposite, and towers are frozen by default"),
        ("use_torch_compile", "model.compile", ""),
        (
            "strategy fsdp_config megatron ulysses_sequence_parallel_size",
            "",
            "`distributed.learners` shards with FSDP2. There is no offloading, Megatron or sequence parallelism",
        ),
    ),
    *_rows(
        "actor_rollout_ref.rollout.",
        ("n", "rollout.samples_per_prompt", "8 by default, not 1"),
        ("temperature top_p top_k", "rollout.temperature rollout.top_p rollout.top_k", ""),
        ("response_length prompt_length", "rollout.max_new_tokens data.max_prompt_tokens", ""),
        ("name", "rollout.engine", "`vllm`, or the built-in `torch`. There is no SGLang"),
        (
            "mode",
            "",
            "none is needed. To sample while the learner trains, set `distributed.collectors` and "
            "`distributed.max_staleness`",
        ),
        (
            "gpu_memory_utilization tensor_model_parallel_size max_model_len free_cache_engine",
            "vllm.gpu_memory_utilization vllm.tensor_parallel_size vllm.max_context_tokens vllm.sleep",
            "",
        ),
        ("max_num_seqs", "rollout.max_concurrent_samples", ""),
        (
            "engine_kwargs.vllm enforce_eager max_num_batched_tokens enable_chunked_prefill",
            "vllm.args",
            "it holds vLLM's arguments, by their own names",
        ),
        (
            "log_prob_micro_batch_size_per_gpu log_prob_micro_batch_size log_prob_max_token_len_per_gpu "
            "log_prob_use_dynamic_bsz",
            "",
            "none is needed, as `train.tokens_per_microbatch` sizes every pass",
        ),
        ("calculate_log_probs", "", "none is needed, as the sampler's log-probs are always kept"),
        (
            "val_kwargs.n val_kwargs.temperature val_kwargs.top_p val_kwargs.top_k",
            "eval.samples_per_prompt eval.temperature eval.top_p eval.top_k",
            "",
        ),
        (
            "val_kwargs.do_sample",
            "eval.samples_per_prompt",
            "sampled replies give the score by default. At 0, the greedy one does",
        ),
        (
            "multi_turn.enable multi_turn.tool_config_path",
            "tools",
            "it lists [functions or MCP servers](../agents.md), not a file of them, and turns episodes on",
        ),
        ("multi_turn.max_assistant_turns", "rollout.max_turns", ""),
        (
            "agent.default_agent_loop agent.agent_loop_config_path",
            "workflow",
            "a workflow has [another form](../agents.md#write-your-own-workflow)",
        ),
    ),
    *_rows(
        "",
        (
            "actor_rollout_ref.ref",
            "",
            "none is needed, as the reference loads when a KL term needs it. `model.frozen_dtype` says how it is held",
        ),
        ("actor_rollout_ref", "", ""),
    ),
    *_rows(
        "algorithm.",
        (
            "adv_estimator",
            "algorithm.name",
            "`grpo`, `rloo` and `remax` keep their names. `gae` is `ppo` here, and `reinforce_plus_plus` is "
            "`reinforceplusplus`",
        ),
        (
            "gamma lam",
            "algorithm.advantage_args.gamma algorithm.advantage_args.lam",
            "only for an advantage function that has it, such as that of `ppo`",
        ),
        (
            "norm_adv_by_std_in_grpo",
            "algorithm.advantage=opmd",
            "that stands for false. `algorithm.name=dr_grpo` includes it",
        ),
        (
            "use_kl_in_reward kl_ctrl.kl_coef",
            "algorithm.kl_penalty_coef",
            "it is the weight, and 0 by default. Any other turns the penalty on. With GRPO, it needs "
            "`algorithm.name=grpo_verl`",
        ),
        ("kl_penalty", "algorithm.kl_penalty_estimator", _ESTIMATORS),
        (
            "kl_ctrl.type kl_ctrl.target_kl",
            "algorithm.kl_penalty_target",
            "it is the target, and setting it makes the weight adapt",
        ),
        ("kl_ctrl.horizon", "algorithm.kl_penalty_horizon_samples", ""),
        (
            "filter_groups",
            "algorithm.max_refills",
            "it counts the extra rounds, so set it to `max_num_gen_batches` less 1. Groups are judged by their reward",
        ),
        (
            "rollout_correction.rollout_is",
            "algorithm.importance_correction",
            "always per token, and [on by default](../algorithms.md#importance-correction)",
        ),
        ("rollout_correction.rollout_is_threshold", "algorithm.importance_cap", ""),
        ("rollout_correction use_pf_ppo pf_ppo kl_ctrl _target_", "", ""),
    ),
    *_rows(
        "critic.",
        ("model.path optim.lr cliprange_value", "critic.path critic.lr critic.cliprange_value", ""),
        ("enable", "algorithm.name=ppo", "a critic loads when the advantage function needs one"),
        (
            "model optim strategy grad_clip ppo_epochs ppo_mini_batch_size ppo_micro_batch_size "
            "ppo_micro_batch_size_per_gpu ppo_max_token_len_per_gpu use_dynamic_bsz forward_micro_batch_size "
            "forward_micro_batch_size_per_gpu forward_max_token_len_per_gpu ulysses_sequence_parallel_size "
            "loss_agg_mode shuffle checkpoint rollout_n profiler data_loader_seed _target_",
            "",
            "but for its path, rate and clip range, the critic has the policy's settings",
        ),
    ),
    *_rows(
        "",
        (
            "custom_reward_function reward.custom_reward_function",
            "reward",
            "write `file.py:compute_score`. The function [works "
            "unchanged](../rewards.md#rewards-written-for-trl-or-verl)",
        ),
        (
            "reward_model.enable reward_model.model.path reward.reward_model.enable reward.reward_model.model_path",
            "reward",
            "write `[{name: reward_model, args: {path: ...}}]`",
        ),
        (
            "reward_model.overlong_buffer reward_model.reward_kwargs.overlong_buffer_cfg "
            "reward.reward_kwargs.overlong_buffer_cfg",
            "algorithm.overlong_buffer_tokens algorithm.overlong_penalty",
            "the first is its `len`, and the second its `penalty_factor`",
        ),
        (
            "reward_model.reward_manager reward_manager reward.reward_manager",
            "",
            "none is needed, as a reward's arguments tell its form. `reward_workers` scores in parallel",
        ),
        ("reward.num_workers", "reward_workers", ""),
        (
            "reward_model reward.reward_model reward.reward_kwargs reward.sandbox_fusion global_profiler "
            "transfer_queue",
            "",
            "",
        ),
        ("ray_kwargs", "", "`distributed.address` names the Ray cluster to join"),
    ),
    *_rows(
        "trainer.",
        ("total_epochs total_training_steps", "data.epochs train.steps", "with both, the run ends at the first"),
        (
            "save_freq test_freq",
            "checkpoint.every eval.every",
            f"it counts updates, not steps, so multiply by {_UPDATES_PER_STEP}. For -1, leave it unset",
        ),
        ("max_actor_ckpt_to_keep max_critic_ckpt_to_keep", "checkpoint.keep", "a checkpoint holds both models"),
        ("default_local_dir", "out", ""),
        (
            "resume_mode resume_from_path",
            "resume=true",
            "off by default. It goes on from the latest checkpoint in `out`",
        ),
        ("project_name experiment_name", "wandb.project wandb.name", "the run's folder is `out`"),
        ("logger", "wandb.enable", "`ding-llm train` always logs to the console, JSONL and TensorBoard"),
        ("rollout_data_dir", "log.rollouts_every", "by default, every reply goes to `rollouts.jsonl` in `out`"),
        ("val_before_train", "", "none is needed, as a run with `eval.path` always evaluates at its start"),
        (
            "val_only validation_data_dir log_val_generations",
            "",
            "`ding-llm eval` only evaluates, and keeps the replies",
        ),
        (
            "n_gpus_per_node nnodes",
            "",
            "GPUs are counted by role, in `distributed.learners` and `distributed.collectors`, on whichever nodes "
            "Ray has",
        ),
        ("device", "model.device", ""),
        (
            "critic_warmup balance_batch default_hdfs_dir del_local_ckpt_after_load use_legacy_worker_impl "
            "esi_redundant_time ray_wait_register_center_timeout",
            "",
            "",
        ),
    ),
]
