"""Subjects that repeat a few motifs, of which any number of images can be drawn."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from tools.simulate.dense_subjects import draw_crystal, draw_dense_scene, draw_modules
from tools.simulate.subjects import (
    NATURAL_SUBJECTS,
    SCIENTIFIC_SUBJECTS,
    blur_gaussian,
    compute_luma,
    draw_fabric,
    draw_graphic,
    draw_photograph,
    draw_subject,
    generate_smooth_field,
    sample_key,
    sample_log_uniform,
)

SUPERSAMPLING = 4
SCENE_MARGIN = 160  # A scene that is drawn once is this much larger than the images cut from it.


def create_subject(rng, photographs, max_size):
    """Return `draw_image(size)`, which draws another (3, size, size) image of a random subject.

    Some subjects hardly repeat, so that the networks also see dictionaries that are of little use.
    """
    kind = sample_key(rng, {"motifs": 62, "periodic": 16, "dense": 8, "ordinary": 14})
    if kind == "motifs":
        return _MotifSubject.sample(rng, photographs).draw_image
    scene_size = max_size + SCENE_MARGIN
    if kind == "ordinary":
        weights = rng.choice([NATURAL_SUBJECTS, SCIENTIFIC_SUBJECTS]) | {draw_fabric: 25}
        del weights[draw_graphic]  # Its font is that of a benchmark subject.
        scene = draw_subject(rng, scene_size, 3, photographs, weights)
    else:
        generators = {draw_crystal: 4, draw_modules: 1} if kind == "periodic" else {}
        grey = sample_key(rng, generators or {draw_dense_scene: 1})(rng, scene_size)
        for _ in range(2 * (kind == "periodic")):  # Uneven contrast, and uneven brightness
            field = generate_smooth_field(rng, scene_size, sample_log_uniform(rng, 30, 200))
            grey = grey * np.exp(rng.uniform(0, 0.2) * field)
        low, high = np.quantile(grey, [0, 0.999])
        scene = _colourize(rng, (grey[None] - low) / (high - low or 1)).clip(0, 1)

    def crop_scene(size):
        """Return a random crop of the scene."""
        top, left = rng.integers(scene_size - size + 1, size=2)
        return scene[:, top : top + size, left : left + size]

    return crop_scene


def _colourize(rng, coverage):
    """Return an RGB image that goes from a random background to a random foreground colour."""
    background, foreground = _sample_colours(rng)
    return background + coverage * (foreground - background)


def _sample_colours(rng):
    """Return a background and a foreground colour of shape (3, 1, 1), one light and one dark."""
    levels = rng.permutation([rng.uniform(0.02, 0.35), rng.uniform(0.55, 0.95)])
    tints = rng.choice([0.02, 0.12, 0.3]) * rng.normal(size=(2, 3, 1, 1))
    return (levels[:, None, None, None] + tints).clip(0, 1)


def _draw_strokes(rng, size):
    """Return a glyph of a few lines and arcs, at `SUPERSAMPLING` times the resolution."""
    canvas = Image.new("F", (size * SUPERSAMPLING,) * 2)
    context, width = ImageDraw.Draw(canvas), int(rng.integers(3, 8))
    for _ in range(rng.integers(1, 5)):
        # Letters and components have their corners on a coarse grid.
        points = (rng.integers(3, size=(2, 2)) * 0.38 + 0.12) * size * SUPERSAMPLING
        if rng.random() < 0.6:
            context.line(points.ravel().tolist(), 1, width)
        else:
            box = np.sort(points, axis=0) + np.array([[-2], [2]])
            start = rng.integers(4) * 90
            context.arc(box.ravel().tolist(), start, start + rng.uniform(120, 400), 1, width)
    return np.array(canvas)


def _draw_blob(rng, size):
    """Return a smooth or thresholded random shape, at `SUPERSAMPLING` times the resolution."""
    length = size * SUPERSAMPLING
    field = generate_smooth_field(rng, length, SUPERSAMPLING * rng.uniform(1.2, 1 + size / 3))
    window = np.outer(*[np.hanning(length + 2)[1:-1] ** rng.uniform(0.1, 0.8)] * 2)
    return window * field**2 / 3 if rng.random() < 0.5 else np.float32(window * field > 0.1)


def _draw_polygon(rng, size):
    """Return a filled convex particle, at `SUPERSAMPLING` times the resolution."""
    length = size * SUPERSAMPLING
    canvas = Image.new("F", (length, length))
    circle = length / 2, length / 2, length * rng.uniform(0.2, 0.48)
    ImageDraw.Draw(canvas).regular_polygon(circle, int(rng.integers(3, 9)), rng.uniform(0, 90), 1)
    return np.array(canvas)


@dataclass(frozen=True)
class _MotifSubject:
    """Motifs on a lattice, in rows or scattered. A few are missing, and a few occur only once."""

    rng: np.random.Generator
    photographs: list
    draw_motif: object
    motif_size: int
    motifs: list
    frequencies: np.ndarray
    layout: str
    lattice: np.ndarray  # (2, 2), the two basis vectors as rows
    has_subpixel_positions: bool
    colours: np.ndarray  # (1 + n_motifs, 3, 1, 1), starting with the background
    blur_sigma: float
    gain_sigma: float
    texture_contrast: float
    coverage_threshold: float

    @classmethod
    def sample(cls, rng, photographs):
        """Return a subject with random properties."""
        size = round(sample_log_uniform(rng, 5, 24))
        draw_motif = sample_key(rng, {_draw_strokes: 5, _draw_blob: 4, _draw_polygon: 1.5})
        layout = sample_key(rng, {"grid": 3, "oblique": 2, "rows": 2.5, "scattered": 2.5})
        motifs = [draw_motif(rng, size) for _ in range(round(sample_log_uniform(rng, 0.7, 24)))]
        lattice = np.diag(size + rng.integers(-1, 4, 2)).astype(float)
        if layout == "oblique":
            angles = rng.uniform(0, np.pi) + np.array([0, rng.choice([1.05, 1.57])])
            lattice = size * rng.uniform(0.8, 1.3) * np.c_[np.cos(angles), np.sin(angles)]
        background, foreground = _sample_colours(rng)
        tints = rng.choice([0, 0.2, 0.35]) * rng.normal(size=(len(motifs), 3, 1, 1))
        return cls(
            rng,
            photographs,
            draw_motif,
            size,
            motifs,
            rng.dirichlet(np.full(len(motifs), 3)),
            layout,
            lattice,
            rng.random() < (0.8 if layout in ("oblique", "scattered") else 0.25),
            np.array([background, *(foreground + tints)]).clip(0, 1),
            blur_sigma=rng.choice([0, rng.uniform(0.3, 0.6 + size / 10)]),
            gain_sigma=rng.choice([0, 0, rng.uniform(0.02, 0.25)]),
            texture_contrast=rng.choice([0, 0, 0, rng.uniform(0.05, 0.6)]),
            coverage_threshold=rng.choice([-9, -9, -9, rng.uniform(-0.7, 0.3)]),
        )

    def draw_image(self, size):
        """Return a new (3, size, size) image of the subject."""
        rng, margin = self.rng, self.motif_size + 2
        image = np.zeros((3, size + 2 * margin, size + 2 * margin), np.float32)
        pooled = {}
        for position in self._sample_positions(size + margin):
            index = rng.choice(len(self.motifs), p=self.frequencies)
            corner, shift = np.divmod(np.int32(position * SUPERSAMPLING), SUPERSAMPLING)
            key = index, *(shift * self.has_subpixel_positions)
            if (variate := rng.random()) < 0.015:  # A motif that occurs once
                pixels = _pool_motif(self.draw_motif(rng, self.motif_size), key[1:])
            elif variate < 0.03:  # A vacancy
                continue
            elif (pixels := pooled.get(key)) is None:
                pixels = pooled[key] = _pool_motif(self.motifs[index], key[1:])
            colour = (self.colours[1 + index] - self.colours[0]) * rng.lognormal(0, self.gain_sigma)
            top, left = corner
            image[:, top : top + len(pixels), left : left + len(pixels)] += colour * pixels
        image = image[:, margin:-margin, margin:-margin] + self.colours[0]
        image = blur_gaussian(image, self.blur_sigma) + 0.015 * generate_smooth_field(rng, size, 70)
        if self.texture_contrast or self.coverage_threshold > -9:
            photograph = draw_photograph(rng, size, self.photographs)
            image += self.texture_contrast * (compute_luma(photograph) - 0.5)
            is_covered = generate_smooth_field(rng, size, size) > self.coverage_threshold
            image = np.where(is_covered, image, photograph)
        return image.clip(0, 1)

    def _sample_positions(self, extent):
        """Return the (row, column) of each motif's corner, from 0 to `extent`."""
        rng, spacing = self.rng, abs(np.linalg.det(self.lattice)) ** 0.5
        if self.layout == "scattered":
            return rng.uniform(0, extent, (int(rng.uniform(0.2, 0.9) * (extent / spacing) ** 2), 2))
        radius = int(2 * extent / spacing)
        indices = np.mgrid[-radius:radius, -radius:radius].reshape(2, -1).T
        positions = indices @ self.lattice + rng.integers(extent, size=2)
        if self.layout == "rows":  # Of text, with proportional spacing and gaps between words
            advances = rng.uniform(-0.3, 0.1, (2 * radius, 2 * radius))
            advances += 0.6 * (rng.random(advances.shape) < 0.17)
            offsets = advances.cumsum(axis=1)
            positions[:, 1] += self.motif_size * (offsets - offsets[:, radius, None]).ravel()
        return positions[((positions >= 0) & (positions < extent)).all(axis=1)]


def _pool_motif(motif, shift):
    """Return the supersampled `motif` at the image's resolution, shifted by `shift` subpixels."""
    padded = ndimage.shift(np.pad(motif, (0, SUPERSAMPLING)), shift, order=0)
    length = len(padded) // SUPERSAMPLING
    return padded.reshape(length, SUPERSAMPLING, length, SUPERSAMPLING).mean(axis=(1, 3))
