"""What a program means, with no device: sizes, tensor types, storage, contracts and graphs."""
