"""The config manager and the viewer of runs, in a browser. Only `launch` needs Streamlit."""

from .derived import get_train_batch_size, get_train_batch_size_per_gpu, parse_priority_fn_args
from .serving import launch

__all__ = ["get_train_batch_size", "get_train_batch_size_per_gpu", "launch", "parse_priority_fn_args"]
