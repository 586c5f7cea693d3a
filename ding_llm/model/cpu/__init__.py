"""The CPU's path: attention and sampling in C, oneDNN's products, and the heap's settings."""
