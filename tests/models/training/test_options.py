"""Validation of the training configuration."""

import pytest

from serupa.errors import InvalidValueError
from serupa.models.training.options import TrainingConfig


@pytest.mark.parametrize(
    ("arguments", "option_name", "expected_message"),
    [
        ({"holdout": 1}, "holdout", "below 1, but got 1"),
        ({"recipe": "paper"}, "recipe", "only recipe 'serupa'"),
        ({"added_parts": ("prior",)}, "with_parts", "no part 'prior'; choose from slantlet"),
        ({"removed_parts": ("prior",)}, "without_parts", "no part 'prior'; choose from slantlet"),
    ],
)
def test_invalid_config_error_names_public_option(arguments, option_name, expected_message):
    with pytest.raises(InvalidValueError, match=expected_message) as error_info:
        TrainingConfig("cnn-slt", **arguments)
    assert error_info.value.field == option_name
