"""Draw a dictionary as a montage of its atoms."""

import math

import numpy as np
from PIL import Image

from ksvd_denoise.arrays.colour import RGB_TO_OPPONENT, convert_to_opponent
from ksvd_denoise.dictionaries.model import COLOUR_SPACES, Dictionary
from ksvd_denoise.stages.shrinkage.stage import load_network_weights
from ksvd_denoise.stages.shrinkage.step import PATCH_SHAPE

_MAX_TILE_SIZE = 40  # In pixels. Atoms are enlarged by an integer factor, up to this size.
_TILE_SPACING = 2


def load_network_atoms(n_channels: int) -> Dictionary:
    """Return the synthesis atoms of the shrinkage networks of `standard`, in step order."""
    atoms = np.concatenate(
        [load_network_weights(name, n_channels)["synthesis_atoms"] for name in ("first", "second")]
    )
    patches = convert_to_opponent(atoms.reshape(-1, n_channels, *PATCH_SHAPE))
    return Dictionary(patches.reshape(len(patches), -1), PATCH_SHAPE, COLOUR_SPACES[n_channels])


def draw_atoms(dictionary: Dictionary) -> Image.Image:
    """Return a row-major montage of the atoms, each at full contrast with zero as mid-grey."""
    patches = np.moveaxis(dictionary.patches, 1, -1)
    rgb = patches @ RGB_TO_OPPONENT if dictionary.n_channels == 3 else patches.repeat(3, axis=-1)
    peaks = np.abs(rgb).max(axis=(1, 2, 3), keepdims=True).clip(min=1e-12)
    tiles = np.round(127.5 * (1 + rgb / peaks)).astype(np.uint8)
    zoom = _MAX_TILE_SIZE // max(dictionary.patch_shape)
    stride_y, stride_x = (size * zoom + _TILE_SPACING for size in dictionary.patch_shape)
    n_columns = math.ceil(math.sqrt(len(tiles)))
    n_rows = math.ceil(len(tiles) / n_columns)
    montage_size = n_columns * stride_x + _TILE_SPACING, n_rows * stride_y + _TILE_SPACING
    montage = Image.new("RGB", montage_size)
    for index, tile in enumerate(tiles):
        row, column = divmod(index, n_columns)
        enlarged = Image.fromarray(tile.repeat(zoom, axis=0).repeat(zoom, axis=1))
        montage.paste(enlarged, (_TILE_SPACING + column * stride_x, _TILE_SPACING + row * stride_y))
    return montage
