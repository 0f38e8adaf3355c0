"""Patch grids, patch extraction and averaging, block matching and optical flow."""
