"""The built-in engine on a GPU: a CUDA graph for each bucket of rows, over a paged cache."""
