"""The device: finding it, its queue, its memory and its pipelines."""
