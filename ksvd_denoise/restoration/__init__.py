"""Denoising, inpainting and demosaicking of volumes, and the loop over slabs and tiles."""
