"""Tools that generate the bundled weights and the figures. Run as `python -m tools.NAME`."""
