"""The CPU's path: attention, decoding and sampling in C, oneDNN's products, a fused norm, and the heap's settings."""
