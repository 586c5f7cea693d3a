"""Where experiences wait between collection and training."""

from .queue import BufferedData, BufferShortage, GroupQueue, experience_buffer

__all__ = ["BufferShortage", "BufferedData", "GroupQueue", "experience_buffer"]
