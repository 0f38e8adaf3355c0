"""Serialization and validation of `NoiseModel`."""

import json
from dataclasses import MISSING, fields
from pathlib import Path

import numpy as np
import pytest

from ksvd_denoise import InputError, NoiseModel, denoise, estimate_noise

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# The output of `ksvd-denoise noise sample_images/noisy.png --json` in version 0.2.0
RELEASED_MODEL_PATH = Path(__file__).parents[1] / "data" / "noise_model_v1.json"


@pytest.fixture
def serialized_model(smooth_image, rng):
    return estimate_noise(rng.normal(smooth_image, 0.1)).as_dict()


def test_json_round_trip_gives_identical_output(colour_photograph, rng):
    sigmas = (4 + colour_photograph / 20) * np.linspace(0.3, 2, 256)[:, None]
    noisy = rng.normal(colour_photograph, sigmas)
    model = estimate_noise(noisy, channel_axis=2)
    loaded = NoiseModel.from_dict(json.loads(json.dumps(model.as_dict(), allow_nan=False)))
    assert loaded.depends_on_place
    np.testing.assert_array_equal(
        denoise(noisy, channel_axis=2, noise=loaded), denoise(noisy, channel_axis=2, noise=model)
    )


def test_released_json_loads_with_the_same_values():
    record = json.loads(RELEASED_MODEL_PATH.read_text(encoding="utf-8"))
    model = NoiseModel.from_dict(record)
    for name in "input", "status", "series", "pixel_type":  # Added by the command
        del record[name]
    for name in "sigma", "grain":  # Recomputed, so the last digit may depend on the platform
        record[name] = pytest.approx(record[name], rel=1e-12)
    assert model.as_dict() == record | {"has_impulses": False, "has_static_texture": False}
    assert np.isnan(model.gain).all()


@pytest.mark.parametrize(
    ("changes", "expected_reason"),
    [
        ({"sigmas": [[1, 2]]}, "sigmas has shape (1, 2), expected (1, 65)"),
        ({"limits": [[0, 1, 2]]}, "limits has shape (1, 3), expected (1, 2)"),
        ({"gain": None}, "gain has shape (), expected (1,)"),
        ({"field": [1]}, "field has shape (1,), expected a non-empty (1, n_rows, n_columns)"),
        (
            {"field": [[[]]]},
            "field has shape (1, 1, 0), expected a non-empty (1, n_rows, n_columns)",
        ),
        (
            {"channel_sigmas": []},
            "channel_sigmas has shape (0,), expected (n_channels,) with n_channels >= 1",
        ),
        ({"is_colour": True}, "is_colour is true with n_channels=1, expected 3 channels"),
        ({"levels": "x"}, "levels is 'x', expected a rectangular array of numbers"),
        (
            {"levels": [[0] * 65, [0]]},
            "levels is [[0, 0, 0, ...], [0]], expected a rectangular array of numbers",
        ),
        ({"spectrum": [[-1] * 8]}, "spectrum[0, 0] is -1.0, expected a finite number >= 0"),
        ({"channel_sigmas": [None]}, "channel_sigmas[0] is nan, expected a finite number >= 0"),
        ({"levels": [[0] * 64 + [np.inf]]}, "levels[0, 64] is inf, expected a finite number"),
        (
            {"levels": [[2] * 64 + [1]]},
            "levels[0, 64] is 1.0, expected a value >= the previous level",
        ),
        (
            {"limits": [[9, 3]]},
            "limits[0] is [9.0, 3.0], expected [lower, upper] with lower < upper",
        ),
    ],
)
def test_invalid_field_is_reported(serialized_model, changes, expected_reason):
    with pytest.raises(InputError) as error:
        NoiseModel.from_dict(serialized_model | changes)
    assert str(error.value) == f"invalid noise model: {expected_reason}"


@pytest.mark.parametrize(
    "name", [field.name for field in fields(NoiseModel) if field.default is MISSING]
)
def test_missing_field_is_reported(serialized_model, name):
    del serialized_model[name]
    with pytest.raises(InputError, match=f"missing required fields: {name}$"):
        NoiseModel.from_dict(serialized_model)


def test_non_mapping_is_rejected():
    with pytest.raises(InputError, match="expected a mapping of fields, got list"):
        NoiseModel.from_dict([])
