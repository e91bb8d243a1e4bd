"""An encoder for sequences of feature vectors, such as audio frames in .npy files."""

from torch import nn

import condgen
from condgen.nn import RecurrentLayers


@condgen.register("frames")
class FrameEncoder(condgen.Encoder):
    """Joins neighbouring frames, and reads them in both directions."""

    class Options(condgen.Options):
        hidden: int = 128
        """The memory's width."""
        stride: int = 2
        """How many frames make one position."""

    featurizer = condgen.ArrayFeaturizer
    thread_safe = True  # `forward` keeps nothing on the module, so every core may run it

    def __init__(self, options: Options, inputs: condgen.ArrayFeaturizer) -> None:
        super().__init__(width=options.hidden)
        self.stride = options.stride
        self.layers = RecurrentLayers("lstm", options.stride * inputs.width, options.hidden, bidirectional=True)

    def forward(self, batch: condgen.Features) -> condgen.Memory:
        frames = nn.functional.pad(batch["values"], (0, 0, 0, -batch.mask.size(1) % self.stride))  # [B, S, F]
        mask = batch.mask[:, :: self.stride]
        states, final = self.layers(frames.reshape(*mask.shape, -1), mask=mask)
        return condgen.Memory(states, mask, final=final)
