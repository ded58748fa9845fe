"""Enlarging photos: with a network trained on the photo itself, or with a published model."""
