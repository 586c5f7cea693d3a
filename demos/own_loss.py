"""The arithmetic demo with a loss that is defined here. Takes key=value settings."""

import sys

import arithmetic

from ding_llm.config import load_config
from ding_llm.policies.losses import check_loss, log_ratio, masked_mean


def bell_loss(logprob, old_logprob, advantages, action_mask):
    """A policy gradient in which a token's weight falls off smoothly as its ratio to the old policy leaves 1."""
    scaled_log_ratio = log_ratio(logprob.detach(), old_logprob, action_mask) / 0.5
    weight = (-scaled_log_ratio.square()).exp()
    loss = masked_mean(-weight * advantages * logprob, action_mask)
    return loss, {"mean_weight": masked_mean(weight, action_mask).item()}


CONFIG = arithmetic.CONFIG | {"train": {"steps": 14, "lr": 1e-5, "minibatches": 2}}

if __name__ == "__main__":
    print("check_loss:", check_loss(bell_loss) or "no faults")
    arithmetic.main(load_config(CONFIG, sys.argv[1:]), bell_loss)
