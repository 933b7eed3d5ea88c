"""A few of the models that ``make zoo`` checks."""

import pytest

from tests.zoo.models import MODELS

BY_NAME = {model.name: model for model in MODELS}


@pytest.mark.parametrize("name", ["nn.LSTM", "BERT"])
def test_a_model_predicts_and_trains_as_in_pytorch(name):
    pytest.importorskip(BY_NAME[name].library)
    BY_NAME[name].check("reference")
