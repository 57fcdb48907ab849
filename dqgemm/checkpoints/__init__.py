"""Reading and writing checkpoints, in our format and others. Nothing here knows a model's architecture."""

from dqgemm.checkpoints.checkpoint import Checkpoint, Plain, Quantized, Stored
from dqgemm.checkpoints.errors import CheckpointError, blame
from dqgemm.checkpoints.folder import Folder

__all__ = ["Checkpoint", "CheckpointError", "Folder", "Plain", "Quantized", "Stored", "blame"]
