"""The noise model, its estimation, and the detection of pixels that do not follow it."""
