"""Drawings of repeating subjects. No training code draws them."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import gaussian_filter


def draw_printed_page(seed, image_size=256, font_size=14):
    """Return a square uint8 image of dark random letters on a light background."""
    rng = np.random.default_rng(seed)
    characters = list("abcdefghijklmnopqrstuvwxyz     ")
    font = ImageFont.load_default(font_size)
    page = Image.new("L", (image_size, image_size), 235)
    for top in range(0, image_size, font_size + 3):
        line = "".join(rng.choice(characters, image_size // 5))
        ImageDraw.Draw(page).text((2, top), line, fill=20, font=font)
    return np.array(page)


def draw_rings(seed, image_size=256):
    """Return a square image of overlapping bright rings of radius 3, at random positions."""
    rows, columns = np.indices((image_size, image_size))
    image = np.full((image_size, image_size), 30.0)
    centres = np.random.default_rng(seed).uniform(0, image_size, (image_size**2 // 200, 2))
    for row, column in centres:
        image += 110 * np.exp(-((np.hypot(rows - row, columns - column) - 3) ** 2) / 1.2)
    return image.clip(0, 255)


def draw_circuit(seed, image_size=256):
    """Return a square image like a circuit board: six 8×8 motifs in a random, shifted grid."""
    motif_rng = np.random.default_rng(0)  # Every image uses the same motifs.
    motifs = [np.kron(motif_rng.random((4, 4)) < 0.45, np.ones((2, 2))) for _ in range(6)]
    rng = np.random.default_rng(seed)
    grid_size = image_size // 8 + 1
    blocks = np.array(motifs)[rng.integers(6, size=(grid_size, grid_size))]
    board = blocks.swapaxes(1, 2).reshape(image_size + 8, -1)
    top, left = rng.integers(8, size=2)
    return 60 + 130 * gaussian_filter(board[top : top + image_size, left : left + image_size], 0.7)


def draw_glyph_grid(seed, image_size=256):
    """Return a square image like a dot-matrix display: eight 7×5 glyphs in cells of 10×8 pixels."""
    glyphs = np.pad(np.random.default_rng(5).random((8, 7, 5)) < 0.5, [(0, 0), (0, 3), (0, 3)])
    n_rows, n_columns = image_size // 10 + 1, image_size // 8
    indices = np.random.default_rng(seed).integers(8, size=(n_rows, n_columns))
    return 200 - 130.0 * glyphs[indices].swapaxes(1, 2).reshape(-1, image_size)[:image_size]


def draw_woven_cloth(seed, image_size=256):
    """Return a square colour image of twill, whose shaded threads have one of four colours each."""
    palette = np.array([[200, 60, 50], [230, 220, 190], [50, 80, 150], [60, 130, 80]])
    threads, phases = np.divmod(np.indices((image_size, image_size)), 4)
    colours = palette[np.random.default_rng(seed).integers(4, size=(2, image_size // 4))]
    is_weft = ((threads[0] + threads[1]) % 4 < 2)[..., None]
    shading = np.array([0.45, 1, 0.9, 0.6])[phases][..., None]
    return np.where(
        is_weft, colours[0, threads[0]] * shading[0], colours[1, threads[1]] * shading[1]
    )


SUBJECTS = {
    "printed page": draw_printed_page,
    "rings": draw_rings,
    "circuit": draw_circuit,
    "glyph grid": draw_glyph_grid,
    "woven cloth": draw_woven_cloth,
}
