"""Starting or joining Ray, and sharing out its GPUs."""
