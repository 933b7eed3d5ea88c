import pytest

pytest.importorskip("torch", reason="PyTorch is not installed, so no module is imported from it")
