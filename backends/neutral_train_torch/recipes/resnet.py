"""The convolutional part of a ResNet v1b, laid out as GluonCV's CenterNet holds it."""

from torch import Tensor, nn

_BLOCK_COUNTS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions, or with `bottleneck` one between two 1x1."""

    def __init__(self, in_channels: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        plan = [(width, 3, stride), (width, 3, 1)]
        if bottleneck:
            plan = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        self.depth, self.out_channels, channels = len(plan), plan[-1][0], in_channels
        for n, (out_channels, kernel, step) in enumerate(plan, 1):
            convolution = nn.Conv2d(channels, out_channels, kernel, step, kernel // 2, bias=False)
            self.add_module(f"conv{n}", convolution)
            self.add_module(f"bn{n}", nn.BatchNorm2d(channels := out_channels))
            self.add_module(f"relu{n}", nn.ReLU(inplace=True))
        self.downsample = None
        if stride > 1 or in_channels != channels:
            shortcut = nn.Conv2d(in_channels, channels, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(channels))

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for n in range(1, self.depth + 1):
            y = getattr(self, f"bn{n}")(getattr(self, f"conv{n}")(y))
            if n == self.depth:
                y = y + (x if self.downsample is None else self.downsample(x))
            y = getattr(self, f"relu{n}")(y)
        return y


def resnet_features(depth: int) -> tuple[nn.Sequential, int]:
    """Return the layers, and the number of channels that they give."""
    stem = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
    layers = nn.Sequential(stem, nn.BatchNorm2d(64), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    channels = 64
    for stage, count in enumerate(_BLOCK_COUNTS[depth]):
        blocks = []
        for n in range(count):
            stride = 2 if stage and not n else 1
            blocks.append(ResidualBlock(channels, 64 * 2**stage, stride, bottleneck=depth >= 50))
            channels = blocks[-1].out_channels
        layers.append(nn.Sequential(*blocks))
    return layers, channels
