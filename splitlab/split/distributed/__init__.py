"""The same stages under torchrun, one to a rank, on ``torch.distributed.pipelining``."""

from .pipeline import Pipeline

__all__ = ["Pipeline"]
