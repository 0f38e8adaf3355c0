"""Reading and writing image files and dictionary files. `image` is the entry point for images."""
