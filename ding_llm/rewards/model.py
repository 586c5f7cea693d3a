"""A transformers classifier as a reward."""

import os
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch

from ding_llm._core.dry_run import stop_if_dry_run
from ding_llm.config.schema import ModelConfig
from ding_llm.data.chat.control_tokens import escaped, token_ids
from ding_llm.data.chat.messages import images_in, text_of
from ding_llm.data.chat.template import ChatTemplate
from ding_llm.errors import InputError, first_line, one_of, positive
from ding_llm.model.probe import pick_device
from ding_llm.model.quantized import check_scales_used, check_whole_blocks, quantization_of, unpacking_options
from ding_llm.model.source import without_progress_bars

from .text import reply_text

# Training, evaluation and baselines each build their rewards, and share the weights through this.
_shared_models: WeakValueDictionary[tuple[Any, ...], torch.nn.Module] = WeakValueDictionary()


class RewardModel:
    """Scores by a sequence classifier: its one logit, or else the probability of `label`.

    `path` is a Hub id, a folder or a loaded model. It reads the prompt and the reply, through its chat template if it
    has one. A text beyond its context loses its start, and is counted.
    """

    __name__ = "reward_model"

    def __init__(
        self, path: Any, label: str | None = None, with_prompt: bool = True, batch_size: int = 16, device: str = "auto"
    ) -> None:
        stop_if_dry_run()
        from transformers import AutoConfig, AutoTokenizer

        self._model = path.eval() if isinstance(path, torch.nn.Module) else None
        self._path = str(path) if self._model is None else path.name_or_path
        try:
            config = (
                AutoConfig.from_pretrained(self._path, trust_remote_code=False) if self._model is None else path.config
            )
            self._tokenizer = AutoTokenizer.from_pretrained(self._path, truncation_side="left", trust_remote_code=False)
        except Exception as error:  # The Hub client and tokenizers each raise their own kinds.
            raise InputError(f"Cannot load the reward model {self._path}: {first_line(error)}") from error
        labels = {name: index for index, name in config.id2label.items()}
        if label is None and len(labels) > 1:
            raise InputError(f"{self._path} has several outputs. Give the `label` to reward: {', '.join(labels)}.")
        self._label = None if label is None else labels[one_of("label", label, labels)]
        self._unpacking = unpacking_options(quantization_of(config)) if self._model is None else {}
        if self._unpacking:
            check_whole_blocks(config, self._path)
        text_config = config.get_text_config()
        context = getattr(text_config, "max_position_embeddings", None) or 2**31
        self._limit = min(self._tokenizer.model_max_length, context)
        self._with_prompt = with_prompt
        self._batch_size = int(positive("batch_size", batch_size))
        # A decoder finds a row's last token by the pad id, which may be missing, or be the real last token too.
        pad_id = getattr(text_config, "pad_token_id", None)
        if pad_id is None or pad_id != self._tokenizer.pad_token_id:
            self._batch_size = 1
        self._given = self._model
        self._settings = ModelConfig(device=device)
        pick_device(self._settings)  # Refuses one that is not there.

    def __getstate__(self) -> dict[str, Any]:
        """A copy loads its own weights. A model that was given has to travel, as it may differ from its files."""
        return self.__dict__ | {"_model": self._given}

    @torch.no_grad()
    def __call__(
        self, prompts: Sequence[Any], completions: Sequence[Any], log_metric: Callable[[str, float], None] | None = None
    ) -> list[float]:
        model = self.load()
        tokenizer = self._tokenizer
        texts = [self._text(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
        if tokenizer.chat_template:
            whole = [token_ids(tokenizer, text) for text in texts]
            rows = [ids[-self._limit :] for ids in whole]
        else:  # The tokenizer adds its own marks, which truncation must keep.
            whole = tokenizer(texts, split_special_tokens=True, verbose=False)["input_ids"]
            rows = tokenizer(texts, split_special_tokens=True, truncation=True, max_length=self._limit)["input_ids"]
        if log_metric:
            log_metric("reward_model/truncated", sum(len(ids) > self._limit for ids in whole))
        rewards = []
        for start in range(0, len(texts), self._batch_size):
            part = rows[start : start + self._batch_size]
            inputs = tokenizer.pad(
                {"input_ids": part}, padding=len(part) > 1, padding_side="right", return_tensors="pt"
            )
            logits = model(**inputs.to(model.device)).logits.float()
            if self._label is not None:
                logits = logits.softmax(-1)[:, self._label, None] if logits.shape[1] > 1 else logits.sigmoid()
            rewards += logits[:, 0].tolist()
        return rewards

    def _text(self, prompt: Any, completion: Any) -> str:
        if isinstance(prompt, str) and not self._tokenizer.chat_template:
            return prompt + reply_text(completion) if self._with_prompt else reply_text(completion)
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        said = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
        messages = asked + said if self._with_prompt else said
        if self._with_prompt and images_in(asked):
            raise InputError(
                "A reward model reads only text, so it cannot judge a reply to an image. "
                "Use a reward function, or set with_prompt=false to score the reply alone."
            )
        messages = [{**message, "content": text_of(message.get("content"))} for message in messages]
        if not self._tokenizer.chat_template:
            return "\n".join(message["content"] for message in messages)
        return ChatTemplate.of(self._tokenizer).apply(escaped(self._tokenizer, messages))

    def load(self) -> Any:
        """The model, which loads at the first call."""
        if self._model is None:
            device = pick_device(self._settings)
            key = (device, _identity(self._path))
            self._model = _shared_models[key] = _shared_models.get(key) or self._load(device)
        return self._model

    def _load(self, device: torch.device) -> Any:
        from transformers import AutoModelForSequenceClassification

        with without_progress_bars():
            model, report = AutoModelForSequenceClassification.from_pretrained(
                self._path,
                **self._unpacking,
                dtype="auto" if device.type == "cuda" else torch.float32,
                output_loading_info=True,
                trust_remote_code=False,
            )
        check_scales_used(report["unexpected_keys"], self._path)
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{self._path} lacks {missing[0]}, so its scores would be random. Name a classifier.")
        if self._unpacking and device.type != "cuda":
            model.float()  # MXFP4 unpacks to bf16, whatever is asked for.
        return model.to(device).eval()


def _identity(path: str) -> Any:
    """What tells one model from another: its Hub id, or its folder and when that was written."""
    if not os.path.isdir(path):
        return path
    return os.path.realpath(path), os.path.getmtime(os.path.join(path, "config.json"))
