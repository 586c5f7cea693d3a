"""From a batch to an update: its preparation, micro-batches, the gradient and the optimizer."""
