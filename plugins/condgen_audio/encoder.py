"""An encoder for sound, with an auxiliary CTC loss."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

import condgen
from condgen.nn import Dropout, Linear, RecurrentLayers
from condgen_audio.features import AudioFeaturizer

_CHANNELS = 32


class AudioEncoder(condgen.Encoder):
    """Two strided convolutions leave a position every 40 ms. Residual bidirectional LSTMs follow."""

    class Options(AudioFeaturizer.Options):
        hidden: int = Field(default=256, ge=2)
        """The memory's width."""
        layers: PositiveInt = 2
        """Bidirectional LSTMs."""
        ctc: bool = True
        """Add the loss `ctc`, which teaches attention to align. For targets that follow the sound in order."""
        dropout: float | None = Field(default=None, ge=0, lt=1)
        """By default `train.dropout`."""

    featurizer = AudioFeaturizer
    thread_safe = True

    def __init__(self, options: Options, inputs: AudioFeaturizer) -> None:
        super().__init__(width=options.hidden)
        width = options.hidden
        self.has_ctc, self.dropout = options.ctc, Dropout(options.dropout)
        self.subsample = nn.ModuleList(
            nn.Conv2d(channels, _CHANNELS, 3, stride=2, padding=1) for channels in (1, _CHANNELS)
        )
        self.project = Linear(_CHANNELS * inputs.bands // 4, width)
        self.layers = nn.ModuleList(
            RecurrentLayers("lstm", width, width, bidirectional=True) for _ in range(options.layers)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(options.layers + 1))

    def make_target_losses(self, vocabulary: condgen.Vocabulary) -> dict[str, nn.Module]:
        return {"ctc": CtcLoss(self.width, vocabulary.size)} if self.has_ctc else {}

    def forward(self, batch: condgen.Features) -> condgen.Memory:
        x, mask = batch["mel"][:, None].to(self.project.weight.dtype), batch.mask  # [B, 1, frames, bands]
        for convolution in self.subsample:
            with torch.autocast(x.device.type, enabled=False):  # a CPU would compile a bf16 kernel for each length
                x, mask = convolution(x * mask[:, None, :, None]).relu(), mask[:, ::2]
        x = self.norms[0](self.project(x.transpose(1, 2).flatten(2)))  # [B, S, D]
        for layer, norm in zip(self.layers, self.norms[1:], strict=True):
            states, final = layer(self.dropout(x), mask=mask)
            x = norm(x + states)
        return condgen.Memory(x, mask, final=final)


class CtcLoss(nn.Module):
    """Connectionist temporal classification (Graves et al., 2006) of the target from the memory alone."""

    def __init__(self, width: int, vocabulary_size: int) -> None:
        super().__init__()
        self.output, self.blank = Linear(width, vocabulary_size + 1), vocabulary_size

    def forward(self, memory: condgen.Memory, targets: condgen.Targets) -> Tensor:
        log_probs = self.output(memory.states).float().log_softmax(-1).transpose(0, 1)  # [S, B, V + 1]
        frames, lengths = memory.mask.sum(1), targets.mask.sum(1) - 1  # without STOP
        tokens = targets.outputs.clamp(max=self.blank - 1)  # a word that can only be copied has no row
        device = log_probs.device if log_probs.is_cuda else "cpu"  # Apple's MPS has no kernel for it
        log_probs, tokens, frames, lengths = (part.to(device) for part in (log_probs, tokens, frames, lengths))
        loss = nn.functional.ctc_loss(log_probs, tokens, frames, lengths, self.blank, "sum", zero_infinity=True)
        return loss.to(memory.states.device)
