"""A pretrained model as an encoder."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import condgen
from condgen.nn import steady_weights
from condgen_audio.features import spec_augment
from condgen_pretrained import attention
from condgen_pretrained.featurizer import PictureInputs, PretrainedFeaturizer, TextInputs
from condgen_pretrained.hub import WRITERS, Family
from condgen_pretrained.sound import SoundInputs
from condgen_pretrained.tuning import MAX_DEFAULT_EPOCHS, AddedRows, Tunable

CHECKED_TOKENS = 48  # of the input on which a model is compared with transformers


class PretrainedEncoder(condgen.Encoder):
    """The memory is the model's last hidden states. For a causal model it is the prompt's token embeddings."""

    class Options(PretrainedFeaturizer.Options):
        finetune: bool | None = None
        """Train the encoder. If not, its outputs are computed once and cached. By default true for one half of
        a model that also writes, and with `lora`; false for BERT's family, ViT and DINOv2."""

    featurizer = PretrainedFeaturizer
    thread_safe = True
    has_pretrained_weights = True
    untrained_options = {"trim": False, "grow_vocabulary": False}

    def __init__(self, options: Options, inputs: PretrainedFeaturizer) -> None:
        self.architecture, family = inputs.architecture, inputs.architecture.family
        super().__init__(width=self.architecture.config().hidden_size)
        writes = family in WRITERS
        self.is_tuned = (writes or bool(options.lora)) if options.finetune is None else options.finetune
        if not self.is_tuned:
            options.refuse("lora", "dropout", meant_for="an encoder that is trained ('finetune: true')")
        whole = self.architecture.build(options.dropout, attention.implementation() if writes else None)
        with self.architecture.checking():
            part = _encoder_of(whole, family)
        body = _Body(part, options.lora, self.architecture.stored_names(whole, part), inputs)
        self.body = body if self.is_tuned or family == "causal" else None  # embeddings are not worth a cache
        self.frozen = None if self.body else body
        if not self.is_tuned:
            body.requires_grad_(False)
        self.max_default_epochs = MAX_DEFAULT_EPOCHS if self.is_tuned else None

    def get_input_embeddings(self) -> nn.Embedding:
        body: Any = self.body or self.frozen
        return body.model if body.family == "causal" else body.model.get_input_embeddings()

    @torch.no_grad()
    def initialize(self) -> None:
        """Loads the weights, and refuses a model for which this class does not compute what transformers does."""
        body: Any = self.body or self.frozen
        pretrained, was_training = _encoder_of(self.architecture.download(), body.family), body.training
        with self.architecture.checking():
            name, inputs, wanted = body.reference(pretrained, self.architecture.facts)
            body.load(pretrained)
            inputs = inputs.to(body.weight_rms.device)
            batch = condgen.Features({name: inputs}, {name: inputs.new_ones(inputs.shape[:2], dtype=torch.bool)})
            self.architecture.expect_same(body.eval().encode(batch)["states"][:, : wanted.size(1)], wanted)
        body.train(was_training)

    def optimizer_groups(self) -> list[condgen.ParameterGroup]:
        return [self.body.group()] if self.body else []

    def perturb_frozen(self, arrays: condgen.Arrays, rng: np.random.Generator) -> condgen.Arrays:
        """Cached speech is masked as its spectrogram would have been."""
        if self.architecture.family != "speech":
            return arrays
        return {"states": spec_augment(arrays["states"], rng, SoundInputs.stride)}

    def forward(self, batch: condgen.Features) -> condgen.Memory:
        features = self.body.encode(batch) if self.body else batch
        states = features["states"]
        return condgen.Memory(states.to(torch.promote_types(states.dtype, torch.float32)), features.mask)


class _Body(Tunable):
    """The encoder's network, from `tokens`, `pixels` or `mel` to `states` [B, S, D]."""

    moments: Tensor  # [(mean, std), 3]
    pooling: Tensor  # [grid, patches]

    def __init__(
        self, model: nn.Module, lora: int | None, stored_names: Mapping[str, str], featurizer: PretrainedFeaturizer
    ) -> None:
        super().__init__(model, lora, stored_names)
        self.family, inputs = featurizer.architecture.family, featurizer.inner
        if isinstance(inputs, PictureInputs):
            self.side, self.patches, self.grid = inputs.options.side, inputs.patches, inputs.options.grid
            moments = [inputs.settings.get(key, [0.5] * 3) for key in ("image_mean", "image_std")]
            self.register_buffer("moments", torch.tensor(moments))
            # Adaptive average pooling as a matrix, since ONNX has none for a grid that does not divide the patches.
            pooling = nn.functional.adaptive_avg_pool1d(torch.eye(self.patches), self.grid).T
            self.register_buffer("pooling", pooling.contiguous(), persistent=False)
        elif isinstance(inputs, TextInputs):
            offset = getattr(getattr(model, "embeddings", None), "padding_idx", None)
            inputs.max_tokens -= 0 if offset is None else offset + 1  # RoBERTa's positions start after its padding id
            self.max_tokens = inputs.max_tokens
            if inputs.tokenizer.added:
                self.added = AddedRows(inputs.tokenizer, self.model.get_input_embeddings().embedding_dim)

    def extra_repr(self) -> str:
        """Names the grid, since the key of a frozen stage's cache holds its repr."""
        return f"grid={getattr(self, 'grid', None)}"

    def forward(self, batch: condgen.Features) -> condgen.Features:
        """Encodes as a frozen stage. Half precision halves the cache; T5's states would overflow it."""
        with steady_weights():
            features = self.encode(batch)
        states = features["states"] if self.family == "encoder-decoder" else features["states"].half()
        return condgen.Features({"states": states}, features.masks)

    def encode(self, batch: condgen.Features) -> condgen.Features:
        if self.family == "picture encoder":
            states = self._encode_pictures(batch["pixels"])
            return condgen.Features({"states": states}, {"states": batch.mask.new_ones(states.shape[:2])})
        if self.family == "speech":
            states, mask = self._encode_speech(batch["mel"], batch.mask)
            return condgen.Features({"states": states}, {"states": mask})
        if self.family == "causal":
            states = self.model(batch["tokens"])
        else:
            mask = batch.mask if self.family == "text encoder" else attention.additive(batch.mask[:, None, None])
            states = self.model(**self._text_inputs(batch["tokens"]), attention_mask=mask).last_hidden_state
        return condgen.Features({"states": states}, {"states": batch.mask})

    def reference(self, pretrained: Any, facts: Mapping[str, Any]) -> tuple[str, Tensor, Tensor]:
        """The name of the input, a synthetic one, and the states that transformers gives for it."""
        random = torch.Generator().manual_seed(0)
        if self.family == "picture encoder":
            pixels = torch.randint(256, (1, self.side, self.side, 3), generator=random)
            standard = self._standardize(pixels.to(self.moments.device)).cpu()
            return "pixels", pixels, pretrained(standard, interpolate_pos_encoding=True).last_hidden_state[:, :1]
        if self.family == "speech":
            frames = facts["max_source_positions"] * SoundInputs.stride
            mel = torch.rand(1, frames, facts["num_mel_bins"], generator=random)
            return "mel", mel, pretrained(mel.transpose(1, 2)).last_hidden_state
        tokens = sample_ids(facts["vocab_size"], min(CHECKED_TOKENS, self.max_tokens), pretrained)
        return "tokens", tokens, pretrained(tokens) if self.family == "causal" else pretrained(tokens).last_hidden_state

    def _text_inputs(self, tokens: Tensor) -> dict[str, Tensor]:
        if not hasattr(self, "added"):
            return {"input_ids": tokens}
        scale = getattr(self.model, "embed_scale", 1.0)  # Marian and Pegasus apply it only to what they look up
        return {"inputs_embeds": self.added.embed(self.model.get_input_embeddings(), tokens) * scale}

    def _encode_speech(self, mel: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The states [B, S, D] and their mask, for `mel` [B, frames, bands]. transformers' own pass takes only 30 s."""
        model = self.model
        x = nn.functional.gelu(model.conv1(mel.to(model.conv1.weight.dtype).transpose(1, 2))) * mask[:, None]
        x, mask = nn.functional.gelu(model.conv2(x)).transpose(1, 2), mask[:, ::2]
        x = x + model.embed_positions.weight[: x.size(1)]
        for layer in model.layers:
            x = layer(x, attention.additive(mask[:, None, None]))
        return model.layer_norm(x), mask

    def _standardize(self, pixels: Tensor) -> Tensor:
        return ((pixels.to(self.moments.dtype) / 255 - self.moments[0]) / self.moments[1]).permute(0, 3, 1, 2)

    def _encode_pictures(self, pixels: Tensor) -> Tensor:
        states = self.model(self._standardize(pixels), interpolate_pos_encoding=True).last_hidden_state
        patches = states[:, -(self.patches**2) :].transpose(1, 2).unflatten(2, (self.patches, self.patches))
        pooled = (self.pooling @ patches @ self.pooling.T).flatten(2).transpose(1, 2)
        return torch.cat([states[:, :1], pooled], dim=1)


def sample_ids(size: int, count: int, model: Any) -> Tensor:
    """Random token ids [1, count] to check a model with. None is its padding, which would take no position."""
    ids = torch.randperm(size, generator=torch.Generator().manual_seed(0))
    padding = getattr(getattr(model, "config", None), "pad_token_id", None)
    return ids[ids != (-1 if padding is None else padding)][None, :count]


def _encoder_of(whole: Any, family: Family) -> nn.Module:
    if family in ("encoder-decoder", "speech"):
        return whole.get_encoder()
    if family == "causal":
        return whole.get_input_embeddings()
    whole.pooler = whole.embeddings.mask_token = None  # they serve only classification and pretraining
    return whole
