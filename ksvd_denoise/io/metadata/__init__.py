"""Image metadata: the portable model, TIFF tags, EXIF and XMP."""
