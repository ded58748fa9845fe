import torch.nn.functional as F


def _convolve(function, axes):
    def peer(x, w, bias=None, stride=1, padding=0, dilation=1, groups=1, channels_last=False):
        if channels_last:
            x, w = x.movedim(-1, -axes - 1), w.movedim(-1, 1)
        if isinstance(padding, tuple) and isinstance(padding[0], tuple):
            x, padding = F.pad(x, [n for pair in reversed(padding) for n in pair]), 0
        y = function(x, w, bias, stride, padding, dilation, groups)
        return y.movedim(-axes - 1, -1) if channels_last else y

    return peer


conv1d, conv2d = _convolve(F.conv1d, 1), _convolve(F.conv2d, 2)
