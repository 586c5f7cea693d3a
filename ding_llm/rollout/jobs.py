"""A request on its way through a built-in engine."""

from dataclasses import dataclass

import numpy as np

from ding_llm.errors import InputError
from ding_llm.model.image_marks import marked

from .engine import Completion, Request

NOT_FINITE = "The model's logits are not finite. If it has been trained, lower train.lr."


@dataclass
class Job:
    request: Request
    completion: Completion
    prompt: np.ndarray
    """With its images' marks."""
    max_new_tokens: int
    """The request's, or what the model's context leaves."""
    most_kept: int
    """The tokens that the sampler keeps at most; 0 for all."""

    @classmethod
    def of(cls, request: Request, request_id: int, context_tokens: int | None, vocabulary: int) -> "Job":
        """Checks a request against the model's context and vocabulary."""
        prompt = np.array(request.prompt, np.int64)
        room = context_tokens - len(prompt) if context_tokens else request.max_new_tokens
        if room <= 0:
            raise InputError(
                f"A prompt of {len(prompt)} tokens fills the model's context of {context_tokens}. Shorten it."
            )
        if prompt.min() < 0 or prompt.max() >= vocabulary:
            raise InputError(f"A prompt has ids beyond the model's {vocabulary}. Use the model's own tokenizer.")
        limit = min(request.max_new_tokens, room)
        return cls(
            request, Completion(request_id), marked(prompt, request.images), limit, request.most_kept(vocabulary)
        )

    @property
    def cuts(self) -> tuple[float, int, float]:
        """Its row of the `cuts` of `keep_likeliest`."""
        return self.request.min_p, self.most_kept, self.request.top_p

    @property
    def reports_kept(self) -> bool:
        return self.most_kept > 0 and self.request.needs_kept

    @property
    def remaining(self) -> int:
        return self.max_new_tokens - len(self.completion.tokens)

    def sequence(self) -> np.ndarray:
        """The prompt and the reply so far."""
        return np.concatenate([self.prompt, np.array(self.completion.tokens, np.int64)])
