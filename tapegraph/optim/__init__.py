"""Optimizers and learning-rate schedulers, with PyTorch's arguments and maths. Their ``step()`` records commands."""

from tapegraph.optim import lr_scheduler
from tapegraph.optim.optimizers import SGD, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adam", "AdamW", "RMSprop", "lr_scheduler"]
