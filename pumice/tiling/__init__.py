"""Runs an image network on a large image, a tile at a time."""
