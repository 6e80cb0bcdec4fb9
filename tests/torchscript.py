"""Newer releases of torch can no longer script or trace a module."""

import pytest
import torch

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
