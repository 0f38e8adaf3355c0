"""Diagnostic figures, each returned as a Pillow RGB image."""
