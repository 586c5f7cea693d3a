"""Reads the rows of a dataset from a file, a folder, the Hub or memory. `read_rows` is the one way in."""

from .sources import Part, Rows, read_rows

__all__ = ["Part", "Rows", "read_rows"]
