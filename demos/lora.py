"""The arithmetic demo with a LoRA adapter, and a KL loss that needs no second model. Takes key=value settings."""

import sys

import arithmetic

from ding_llm.config import load_config

CONFIG = arithmetic.CONFIG | {"lora.rank": 8, "algorithm.kl_coef": 0.001, "train": {"steps": 16, "lr": 3e-4}}

if __name__ == "__main__":
    arithmetic.main(load_config(CONFIG, sys.argv[1:]))
