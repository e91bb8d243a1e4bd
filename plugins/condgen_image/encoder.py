"""An encoder for pictures."""

from pathlib import Path
from typing import Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import nn

import condgen
from condgen.nn import Dropout, Embedding, Linear
from condgen_image.backbones import ResNet, SmallCnn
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
