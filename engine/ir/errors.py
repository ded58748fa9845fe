"""What the engine raises when the fault is not in an argument."""


class NoDriverError(RuntimeError):
    """No Vulkan driver with a usable device was found."""


class DeviceLostError(RuntimeError):
    """The driver reset or lost the device. The engine's Matrices are gone; a new Engine may work."""


class OutOfMemoryError(MemoryError):
    """The device's memory, or the engine's memory limit, is used up. The engine stays usable."""


class CaptureError(RuntimeError):
    """Something was asked of a captured function that replaying its commands cannot do."""
