"""The encoder for pictures, and its backbones: networks from pixels to a grid of features."""

from itertools import pairwise
from pathlib import Path
from pickle import UnpicklingError
from typing import Self

import safetensors.torch
import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

import condgen
from condgen.nn import Dropout, Embedding, Linear
from condgen_image.pictures import PictureFeaturizer


class ImageEncoder(condgen.Encoder):
    """The memory is the backbone's grid: LayerNorm(W features + a position embedding)."""

    class Options(PictureFeaturizer.Options):
        weights: Path | None = None
        """A ResNet's weights, as .safetensors or a torch state dict. By default timm's, from huggingface.co."""
        finetune: bool = False
        """Train the ResNet too, at a hundredth of the learning rate. Far slower, since nothing can be cached."""
        hidden: PositiveInt = 256
        """The memory's width."""
        dropout: float | None = Field(default=None, ge=0, lt=1)
        """By default `train.dropout`."""

        @model_validator(mode="after")
        def _only_a_resnet_is_pretrained(self) -> Self:
            if self.backbone == "cnn" and self.weights:
                raise ValueError("'weights' are for a ResNet, not for cnn")
            return self

    featurizer = PictureFeaturizer
    thread_safe = True
    has_pretrained_weights = True

    def __init__(self, options: Options, inputs: PictureFeaturizer) -> None:
        super().__init__(width=options.hidden)
        self.weights = options.weights
        backbone = SmallCnn() if options.backbone == "cnn" else ResNet(options.backbone)
        trained = options.finetune or options.backbone == "cnn"
        self.backbone = backbone if trained else None
        self.frozen = None if trained else backbone
        self.project = Linear(backbone.channels, options.hidden)
        self.place = Embedding(options.grid**2, options.hidden)
        self.norm = nn.LayerNorm(options.hidden)
        self.dropout = Dropout(options.dropout)

    def initialize(self) -> None:
        if isinstance(backbone := self.frozen or self.backbone, ResNet):
            backbone.load(self.weights)

    def optimizer_groups(self) -> list[condgen.ParameterGroup]:
        tuned = self.backbone
        return [condgen.ParameterGroup(tuned.parameters(), lr_scale=0.01)] if isinstance(tuned, ResNet) else []

    def forward(self, batch: condgen.Features) -> condgen.Memory:
        features = self.backbone(batch) if self.backbone else batch
        states = self.project(features["grid"].to(self.project.weight.dtype))  # [B, S, D]
        positions = self.place(torch.arange(states.size(1), device=states.device))
        return condgen.Memory(self.norm(self.dropout(states) + positions), features.mask)


class Backbone(nn.Module):
    """Maps `pixels` [B, H, W, 3] to `grid` [B, S, channels], row by row. As Features, so that it can be frozen."""

    layers: nn.Module
    channels: int
    mean_std: Tensor

    def __init__(self) -> None:
        super().__init__()
        imagenet = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])  # by colour channel
        self.register_buffer("mean_std", imagenet, persistent=False)

    def forward(self, batch: condgen.Features) -> condgen.Features:
        pixels = batch["pixels"].to(next(self.parameters()).dtype) / 255
        normalized = (pixels - self.mean_std[0]) / self.mean_std[1]
        # The permuted view has the channels last in memory, as the fast kernels want.
        grid = self.layers(normalized.permute(0, 3, 1, 2)).flatten(2).transpose(1, 2)
        if not next(self.parameters()).requires_grad:
            grid = grid.half()  # halves the cache
        return condgen.Features({"grid": grid}, {"grid": grid.new_ones(grid.shape[:2], dtype=torch.bool)})


class SmallCnn(Backbone):
    """Four strided convolutions. Group normalization keeps a picture's features independent of its batch."""

    channels = 128

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise([3, 24, 48, 96, self.channels]):
            self.layers.extend([nn.Conv2d(inputs, outputs, 3, 2, 1), nn.GroupNorm(4, outputs), nn.ReLU()])


class ResNet(Backbone):
    """A torchvision ResNet without its classifier."""

    def __init__(self, name: str) -> None:
        import torchvision  # slow to import, and only needed here

        super().__init__()
        self.name, whole = name, torchvision.models.get_model(name)
        self.channels = whole.fc.in_features
        self.layers = nn.Sequential()
        for key, layer in list(whole.named_children())[:-2]:
            self.layers.add_module(key, layer)
        self.layers.to(memory_format=torch.channels_last)

    def train(self, mode: bool = True) -> Self:
        """Batch normalization keeps its pretrained statistics: a batch here holds too few pictures to give any."""
        return super().train(False)

    def load(self, path: Path | None) -> None:
        path = path or _download(f"timm/{self.name}.a1_in1k")
        try:
            safe = path.suffix == ".safetensors"
            weights = safetensors.torch.load_file(path) if safe else torch.load(path, "cpu", weights_only=True)
            self.layers.load_state_dict({key: value for key, value in weights.items() if not key.startswith("fc.")})
        except (OSError, RuntimeError, EOFError, AttributeError, UnpicklingError, safetensors.SafetensorError) as error:
            raise condgen.CondgenError(
                f"{path} does not hold weights for torchvision's {self.name} ({error!s:.200}). Check 'weights'."
            ) from None


def _download(repository: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # its network errors have no common base
        raise condgen.CondgenError(
            f"{repository} could not be fetched from huggingface.co ({error!s:.200}). Give the encoder a local "
            "file as 'weights', or use 'backbone: cnn', which needs none."
        ) from None
