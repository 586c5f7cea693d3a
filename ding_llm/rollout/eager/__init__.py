"""The built-in engine that launches each operation from Python. It serves a CPU, and any model."""
