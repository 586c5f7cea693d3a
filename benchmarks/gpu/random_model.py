"""A child process that saves a Qwen2 model with random weights and a made-up tokenizer, so nothing is downloaded."""

from typing import Any

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2Tokenizer

from .events import Events, run_job
from .workloads import SHAPES, Shape, words

_SPACE = "Ġ"  # As byte-level BPE writes it.
_PAD, _EOS = "<|pad|>", "<|endoftext|>"


def make_tokenizer(shape: Shape) -> Qwen2Tokenizer:
    """The end token's id lies just past the model's vocabulary. No side can sample it, so no reply ends early."""
    spaced = [_SPACE + word for word in words(shape)]
    tokens = [*sorted(ByteLevel.alphabet()), *spaced, _PAD, _EOS]
    return Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[(token[:-1], token[-1]) for token in spaced],
        pad_token=_PAD,
        eos_token=_EOS,
        unk_token=None,
    )


def make_config(shape: Shape) -> Qwen2Config:
    return Qwen2Config(
        vocab_size=shape.vocab,
        hidden_size=shape.hidden,
        intermediate_size=shape.mlp,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        tie_word_embeddings=shape.tied,
    )


def main(job: dict[str, Any], events: Events) -> None:
    shape = SHAPES[job["shape"]]
    torch.manual_seed(0)
    with torch.device(job["device"]):
        # vLLM computes in the checkpoint's dtype.
        model = AutoModelForCausalLM.from_config(make_config(shape), dtype=getattr(torch, job["dtype"]))
    model.save_pretrained(job["model"])
    make_tokenizer(shape).save_pretrained(job["model"])


if __name__ == "__main__":
    run_job(main)
