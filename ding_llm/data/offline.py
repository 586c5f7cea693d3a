"""Supervised examples and preference pairs as experiences."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ding_llm._core.log import logger
from ding_llm.errors import InputError

from .chat.transcript import Transcriber, Transcript, Unusable
from .experience import Experience
from .layouts import Sample


class OfflineDataset(list[list[Experience]]):
    """One group of experiences for each usable row. A pair's group is its chosen row, then its rejected one."""

    dropped = 0
    truncated = 0
    held_out = 0
    samples: Sequence[Sample] = ()
    """What each group was made from."""


def encode_samples(samples: Sequence[Sample], transcriber: Transcriber, all_tokens: bool = False) -> OfflineDataset:
    """Tokenise the samples, cut them to the limit, and drop those with nothing to train on.

    With `all_tokens`, the prompt is trained on too.
    """
    encoder = transcriber.encoder
    limit = min(filter(None, (encoder.data.max_tokens, encoder.context_tokens)), default=None)
    dataset = OfflineDataset()
    usable = []
    reasons: Counter[str] = Counter()
    first: dict[str, str] = {}  # For each reason, where it was first met.
    for sample in samples:
        try:
            transcripts = _transcribe(sample, transcriber, all_tokens)
            dataset.append(_cut(sample, transcripts, limit))
        except Unusable as reason:
            reasons[str(reason)] += 1
            first.setdefault(str(reason), sample.problem.where)
            continue
        usable.append(sample)
        if limit is not None and any(len(transcript.tokens) > limit for transcript in transcripts):
            dataset.truncated += 1
    dataset.dropped = reasons.total()
    dataset.samples = usable
    why = "; ".join(f"{count} because {reason} (first: {first[reason]})" for reason, count in reasons.items())
    if not dataset:
        raise InputError(f"No row is left to train on. Dropped {why}.")
    if dataset.dropped:
        logger.warning("Dropped %d of %d rows: %s.", dataset.dropped, len(samples), why)
    if dataset.truncated:
        logger.warning("Cut %d of %d rows to %d tokens.", dataset.truncated, len(samples), limit)
    return dataset


def _transcribe(sample: Sample, transcriber: Transcriber, all_tokens: bool) -> list[Transcript]:
    transcripts = [transcript for reply in sample.replies for transcript in transcriber(sample, reply)]
    if len(transcripts) > len(sample.replies) > 1:
        raise Unusable("the template rewrites earlier turns, so a reply is not one row: set data.train_on=last_reply")
    limit = transcriber.encoder.data.max_prompt_tokens
    if limit is not None and transcripts[0].mask.index(True) > limit:
        raise Unusable("the prompt is longer than data.max_prompt_tokens")
    if all_tokens:
        tokens = transcripts[-1].tokens
        return [Transcript(tokens, [index > 0 for index in range(len(tokens))])]
    return transcripts


def _cut(sample: Sample, transcripts: list[Transcript], limit: int | None) -> list[Experience]:
    """The transcripts as experiences of at most `limit` tokens."""
    rows = [
        Experience(
            np.array(transcript.tokens[:limit]),
            np.array(transcript.mask[:limit]),
            group=sample.problem.index,
            finish_reason="stop" if len(transcript.tokens[:limit]) == len(transcript.tokens) else "length",
            problem=sample.problem,
            temperature=1.0,
        )
        for transcript in transcripts
        if any(transcript.mask[:limit])
    ]
    if len(rows) < len(sample.replies):
        raise Unusable(f"the limit of {limit} tokens cuts off the whole reply: raise data.max_tokens if you can")
    if len(sample.replies) > 1 and np.array_equal(rows[0].tokens, rows[1].tokens):
        extent = " up to the limit" if rows[0].truncated else ""
        raise Unusable(f"the chosen and the rejected reply are the same{extent}")
    return rows
