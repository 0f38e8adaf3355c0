"""Noise-free drawings of thin lines, whose sparse pixels resemble isolated photons."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tools.simulate.noises import NoisySample
from tools.simulate.subjects import sample_key, sample_log_uniform

SHAPE_WEIGHTS = {"line": 4, "diagonal": 1, "curve": 2, "arc": 2, "text": 2, "polygon": 1}


def simulate_line_art(rng, subjects, size):
    """Simulate an 8-bit drawing with a few colours, with or without antialiasing."""
    scale = int(rng.choice([1, 1, 2, 3]))
    palette = rng.integers(256, size=(rng.choice([2, 3, 8]), 3))
    if rng.random() < 0.7:
        palette[0] = rng.choice([0, 255])
    background, *colours = map(tuple, palette.tolist())
    colours = [colour for colour in colours if np.ptp([sum(colour), sum(background)]) > 9]
    canvas = Image.new("RGB", (size * scale,) * 2, background)
    context = ImageDraw.Draw(canvas)
    context.fontmode = rng.choice(["1", "L"])
    for _ in range(round(sample_log_uniform(rng, 1, size / 2)) if colours else 0):
        _draw_shape(rng, context, size, scale, colours[rng.integers(len(colours))])
    image = canvas.reduce(scale).convert("L" if subjects.n_channels == 1 else "RGB")
    clean = np.atleast_3d(np.float32(image) / 255).transpose(2, 0, 1)
    return NoisySample(clean, clean, has_noise=False)


def _draw_shape(rng, context, size, scale, colour):
    """Draw one random shape on a canvas of `size` times `scale` pixels."""
    extent, width = size * scale, scale * int(rng.choice([1, 1, 1, 2]))
    points = rng.uniform(-0.1, 1.1, (3, 2)) * extent
    match sample_key(rng, SHAPE_WEIGHTS):
        case "line":
            context.line(points[:2].ravel().tolist(), colour, width)
        case "diagonal":
            offset = rng.integers(extent) * rng.choice([-1, 1], 2)
            ends = points[0].round() + np.outer([-1, 1], offset)
            context.line(ends.ravel().tolist(), colour, width)
        case "curve":
            velocities = rng.normal(0, scale, (60, 2)).cumsum(axis=0)
            context.line((points[0] + velocities.cumsum(axis=0)).ravel().tolist(), colour, width)
        case "arc":
            box = np.sort(points[:2], axis=0).ravel().tolist()
            context.arc(box, 0, rng.choice([120, 360]), colour, width)
        case "text":
            text = "".join(map(chr, rng.integers(32, 123, rng.integers(1, 20))))
            font = ImageFont.load_default(int(rng.integers(8, 18)) * scale)
            context.text(points[0].tolist(), text, colour, font)
        case "polygon":
            context.polygon(points.ravel().tolist(), colour)
