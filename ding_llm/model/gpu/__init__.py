"""The GPU's path: Triton attention, a head by rows and compiled layers, each checked at start-up."""
