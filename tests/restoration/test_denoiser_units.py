"""A fitted `Denoiser` or a saved noise model is never applied in other units unnoticed."""

import numpy as np
import pytest
from restoration_helpers import add_noise, load_photo

from ksvd_denoise import Denoiser, InputError, NoiseModel, estimate_noise

NOISY = add_noise(load_photo(64), 15).clip(0, 255).round().astype(np.uint8)


@pytest.mark.parametrize("image", [NOISY / 255, NOISY * np.uint16(257)], ids=["unit", "16-bit"])
def test_image_on_another_scale_is_rejected(image):
    with pytest.raises(InputError, match="convert it to those units"):
        Denoiser.fit([NOISY], preset="fast").apply(image)


def test_another_dtype_in_the_same_units_is_accepted():
    denoiser = Denoiser.fit([NOISY], preset="fast")
    np.testing.assert_allclose(denoiser.apply(np.float32(NOISY)), denoiser.apply(NOISY), atol=1)


def test_frames_that_share_one_buffer_are_all_used():
    frames = [add_noise(load_photo(64), sigma, seed) for seed, sigma in enumerate([20, 20, 20, 2])]

    def read_frames():
        buffer = np.empty_like(frames[0])
        for buffer[:] in frames:
            yield buffer

    assert Denoiser.fit(read_frames()).noise.sigma == Denoiser.fit(frames).noise.sigma


def test_edited_sigma_of_a_noise_model_is_rejected():
    fields = estimate_noise(NOISY).as_dict()
    with pytest.raises(InputError, match="channel_sigmas give"):
        NoiseModel.from_dict(fields | {"sigma": 2 * fields["sigma"]})
