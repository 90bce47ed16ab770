"""Saving and loading: atomic, checksummed, versioned, and free of pickle.

Plain state goes in and comes out: dicts, lists, numbers, text and NumPy arrays. Its owners give it meaning.
"""

from streamblr.checkpoint.arrays import of_arrays
from streamblr.checkpoint.container import Checkpoint
from streamblr.checkpoint.reader import Stored, missing, read
from streamblr.checkpoint.writer import Writer, save

__all__ = ["Checkpoint", "Stored", "Writer", "missing", "of_arrays", "read", "save"]
