"""Process groups and collectives, on torch.distributed."""

from eightfold.parallel.group import ALONE, Group, Pending

__all__ = ["ALONE", "Group", "Pending"]
