"""The engine that samples with vLLM, in a process of its own."""
