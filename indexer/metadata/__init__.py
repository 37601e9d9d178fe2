"""Labels, keys and fields of images, from directory names, metadata files and edits."""
