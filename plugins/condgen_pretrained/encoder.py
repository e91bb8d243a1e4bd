"""A pretrained model as an encoder."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import condgen
from condgen.nn import steady_weights
from condgen_audio.features import spec_augment
from condgen_pretrained import attention, whisper
from condgen_pretrained.featurizer import PictureInputs, PretrainedFeaturizer, TextInputs
from condgen_pretrained.hub import WRITERS, Family
from condgen_pretrained.tuning import MAX_DEFAULT_EPOCHS, Tunable


class PretrainedEncoder(condgen.Encoder):
    """The memory is the model's last hidden states. For a causal model it is the prompt's token embeddings."""

    class Options(PretrainedFeaturizer.Options):
        finetune: bool | None = None
        """Train the encoder. If not, its outputs are computed once and cached. By default true for one half of
        a model that also writes, and with `lora`; false for BERT's family, ViT and DINOv2."""

    featurizer = PretrainedFeaturizer
    untrained_options = {"trim": False}

    def __init__(self, options: Options, inputs: PretrainedFeaturizer) -> None:
        self.architecture, family = inputs.architecture, inputs.architecture.family
        super().__init__(width=self.architecture.config().hidden_size)
        writes = family in WRITERS
        self.is_tuned = (writes or bool(options.lora)) if options.finetune is None else options.finetune
        if not self.is_tuned:
            options.refuse("lora", "dropout", meant_for="an encoder that is trained ('finetune: true')")
        whole = self.architecture.build(options.dropout, attention.implementation() if writes else None)
        body = _Body(_encoder_of(whole, family), options.lora, family, inputs.inner)
        self.body = body if self.is_tuned or family == "causal" else None  # embeddings are not worth a cache
        self.frozen = None if self.body else body
        if not self.is_tuned:
            body.requires_grad_(False)
        self.max_default_epochs = MAX_DEFAULT_EPOCHS if self.is_tuned else None

    def get_input_embeddings(self) -> nn.Embedding:
        body: Any = self.body or self.frozen
        return body.model if body.family == "causal" else body.model.get_input_embeddings()

    def initialize(self) -> None:
        body: Any = self.body or self.frozen
        body.load(_encoder_of(self.architecture.download(), body.family))

    def optimizer_groups(self) -> list[condgen.ParameterGroup]:
        return [self.body.group()] if self.body else []

    def perturb_frozen(self, arrays: condgen.Arrays, rng: np.random.Generator) -> condgen.Arrays:
        """Cached speech is masked as its spectrogram would have been."""
        if self.architecture.family != "speech":
            return arrays
        return {"states": spec_augment(arrays["states"], rng, whisper.SoundInputs.stride)}

    def forward(self, batch: condgen.Features) -> condgen.Memory:
        features = self.body.encode(batch) if self.body else batch
        states = features["states"]
        return condgen.Memory(states.to(torch.promote_types(states.dtype, torch.float32)), features.mask)


class _Body(Tunable):
    """From `tokens`, `pixels` or `mel` to `states` [B, S, D]."""

    moments: Tensor  # [(mean, std), 3]
    pooling: Tensor  # [grid, patches]

    def __init__(self, model: nn.Module, lora: int | None, family: Family, inputs: condgen.Featurizer) -> None:
        super().__init__(model, lora)
        self.family = family
        if isinstance(inputs, PictureInputs):
            self.patches, self.grid = inputs.patches, inputs.options.grid
            moments = [inputs.settings.get(key, [0.5] * 3) for key in ("image_mean", "image_std")]
            self.register_buffer("moments", torch.tensor(moments))
            # Adaptive average pooling as a matrix, since ONNX has none for a grid that does not divide the patches.
            pooling = nn.functional.adaptive_avg_pool1d(torch.eye(self.patches), self.grid).T
            self.register_buffer("pooling", pooling.contiguous(), persistent=False)
        elif isinstance(inputs, TextInputs):
            offset = getattr(getattr(model, "embeddings", None), "padding_idx", None)
            inputs.max_tokens -= 0 if offset is None else offset + 1  # RoBERTa's positions start after its padding id

    def extra_repr(self) -> str:
        """Part of the key of the cache."""
        return f"grid={getattr(self, 'grid', None)}"

    def forward(self, batch: condgen.Features) -> condgen.Features:
        """As a frozen stage. Half precision halves the cache; T5's states would overflow it."""
        with steady_weights():
            features = self.encode(batch)
        states = features["states"] if self.family == "encoder-decoder" else features["states"].half()
        return condgen.Features({"states": states}, features.masks)

    def encode(self, batch: condgen.Features) -> condgen.Features:
        if self.family == "picture encoder":
            states = self._encode_pictures(batch["pixels"])
            return condgen.Features({"states": states}, {"states": batch.mask.new_ones(states.shape[:2])})
        if self.family == "speech":
            states, mask = whisper.encode(self.model, batch["mel"], batch.mask)
            return condgen.Features({"states": states}, {"states": mask})
        if self.family == "causal":
            states = self.model(batch["tokens"])
        else:
            mask = batch.mask if self.family == "text encoder" else attention.additive(batch.mask[:, None, None])
            states = self.model(input_ids=batch["tokens"], attention_mask=mask).last_hidden_state
        return condgen.Features({"states": states}, {"states": batch.mask})

    def _encode_pictures(self, pixels: Tensor) -> Tensor:
        standard = (pixels.to(self.moments.dtype) / 255 - self.moments[0]) / self.moments[1]
        states = self.model(standard.permute(0, 3, 1, 2), interpolate_pos_encoding=True).last_hidden_state
        patches = states[:, -(self.patches**2) :].transpose(1, 2).unflatten(2, (self.patches, self.patches))
        pooled = (self.pooling @ patches @ self.pooling.T).flatten(2).transpose(1, 2)
        return torch.cat([states[:, :1], pooled], dim=1)


def _encoder_of(whole: Any, family: Family) -> nn.Module:
    if family in ("encoder-decoder", "speech"):
        return whole.get_encoder()
    if family == "causal":
        return whole.get_input_embeddings()
    whole.pooler = whole.embeddings.mask_token = None  # they serve only classification and pretraining
    return whole
