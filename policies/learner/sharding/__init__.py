"""A learner whose models are sharded over ranks with FSDP2. All private.

The policy's process is rank 0. It alone sees batches and calls the loss; the ranks turn rows into values per token,
and the loss's gradient by those values into the gradients of the weights.
"""

__all__: list[str] = []
