"""A pretrained model as a decoder: the second half of an encoder-decoder, or a causal language model."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import condgen
from condgen.nn import OutputLayer, Shortlist, cached_in_search
from condgen_pretrained import attention
from condgen_pretrained.attention import KeyValues, additive, as_cache, from_cache
from condgen_pretrained.encoder import CHECKED_TOKENS, PretrainedEncoder, sample_ids
from condgen_pretrained.hub import HubOptions, require
from condgen_pretrained.tokenizer import ModelTokenizer
from condgen_pretrained.tuning import MAX_DEFAULT_EPOCHS, NEW_ROW_GAIN, AddedRows, Tunable

_POSITION_LIMITS = "max_position_embeddings", "max_target_positions", "sliding_window"
_CHECKED_STEPS = 4
_ADDED_BIAS = -3.0  # so that an added character does not start as the rival of the token that it resembles
_SUPPRESSED_BIAS = -50.0  # finite, so that a reference which holds such a token still has a perplexity
_TASK_ROWS = 32  # so that a decoder can start `from` one that served another number of tasks


class _SourceState(NamedTuple):
    """The fixed part of a search's state, which the hypotheses of an input share."""

    memory: condgen.Memory | None  # until the first step has read it
    mask: Tensor  # [B, S]
    key_values: KeyValues  # the source's part of the cache: [B, H, S, d]
    shortlist: Shortlist | None
    starts: Tensor | None = None  # [B, 1]: the task's START, once the first step has read it


class PretrainedDecoder(condgen.Decoder):
    """An encoder-decoder attends to the memory. A causal model reads it as the embeddings before its output."""

    class Options(HubOptions):
        tokenizer: condgen.TokenizerOptions | None = None
        """One that adds tokens to the model's own, such as record."""
        tune_embeddings: bool | None = None
        """Train the token embeddings and the output layer. By default false for an encoder-decoder of texts."""

    logit_bias: Tensor  # [V]: for added characters and suppressed tokens
    languages: Tensor  # the ids that Whisper detects a language among
    stops: Tensor  # the ids that end an output, the tokenizer's first

    untrained_options = {"grow_vocabulary": False}
    changeable_options = ("language",)
    max_default_epochs = MAX_DEFAULT_EPOCHS
    default_label_smoothing = 0.0  # it was pretrained without, and a short run is better spent on the task
    thread_safe = True
    has_pretrained_weights = True

    @classmethod
    def make_tokenizer(cls, options: Options) -> ModelTokenizer:
        return ModelTokenizer.of(options, for_targets=True)

    def __init__(self, options: Options, vocabulary: condgen.Vocabulary) -> None:
        outer = vocabulary.tokenizer
        assert outer is not None
        tokenizer = outer if outer.inner is None else outer.inner
        assert isinstance(tokenizer, ModelTokenizer)
        if options.tokenizer and outer is tokenizer:
            raise condgen.CondgenError(f"{options.model} has a tokenizer of its own. Leave 'tokenizer' out.")
        self.architecture = tokenizer.architecture
        whole = self.architecture.build(options.dropout, attention.implementation())
        config, head = whole.config, whole.get_output_embeddings()
        super().__init__(memory_width=config.hidden_size)
        self.is_causal, self.size = self.architecture.family == "causal", len(outer)
        self.is_speech = self.architecture.family == "speech"
        self.body = Tunable(
            whole.get_decoder(), options.lora, self.architecture.stored_names(whole, whole.get_decoder())
        )
        self.shares_embeddings = self._shares_embeddings(whole)
        limits = (getattr(config, key, None) for key in _POSITION_LIMITS)
        self.max_positions = min(filter(None, limits), default=None)
        self.output_scale = config.hidden_size**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1.0
        self.output = OutputLayer(condgen.Vocabulary(tokenizer.model_size, ()), head.in_features)
        self.output.bias.requires_grad_(False)
        self.output.embedding.requires_grad_(not options.lora)
        if head.weight is self.get_input_embeddings().weight and not self.architecture.has_own_head:
            self.output.embedding.weight = head.weight
        if not self._tunes_embeddings(options):
            self.output.requires_grad_(False)
            self.get_input_embeddings().requires_grad_(False)
        further = [outer.written(outer.tokens[id], id).strip() for id in range(len(tokenizer), len(outer))]
        self.added_inputs = AddedRows(tokenizer, self.get_input_embeddings().embedding_dim, further)
        self.added_outputs = AddedRows(tokenizer, head.in_features, further)
        logit_bias = torch.zeros(self.size)
        logit_bias[tokenizer.model_size : len(tokenizer)] = _ADDED_BIAS
        logit_bias[tokenizer.suppressed] = _SUPPRESSED_BIAS
        self.has_plain_output = not (logit_bias.any() or further)
        language = tokenizer.language_id(options.language)
        self.start_ids = _start_ids(tokenizer, language)
        self.detects_language = self.is_speech and language is None and bool(tokenizer.languages)
        self.has_several_stops = bool(tokenizer.other_stops)
        self.register_buffer("logit_bias", logit_bias, persistent=False)
        self.register_buffer("languages", torch.tensor(list(tokenizer.languages.values())), persistent=False)
        self.register_buffer("stops", torch.tensor([tokenizer.stop, *tokenizer.other_stops]), persistent=False)
        tasks = vocabulary.size - self.size
        self.task_embedding = nn.Embedding.from_pretrained(
            torch.zeros(max(tasks, _TASK_ROWS), config.hidden_size), freeze=tasks == 1
        )

    def get_input_embeddings(self) -> nn.Embedding:
        return self.body.model.get_input_embeddings()

    def connect_encoder(self, encoder: condgen.Encoder) -> bool:
        """The two halves of one model share their embeddings and `lora`, and need no projection."""
        if not isinstance(encoder, PretrainedEncoder) or encoder.architecture.identity != self.architecture.identity:
            return True
        if encoder.is_tuned:
            self._tune_together(encoder)
        return False

    def _tunes_embeddings(self, options: Options) -> bool:
        if options.tune_embeddings is not None:
            return options.tune_embeddings
        is_older = self.architecture.version is None  # its checkpoint has the optimizer's state for them
        return self.architecture.family != "encoder-decoder" or is_older

    def _shares_embeddings(self, whole: Any) -> bool:
        """Whether the model's two halves read one table."""
        if self.architecture.family != "encoder-decoder":
            return self.is_causal
        if self.architecture.version is None:  # then it was stored with one, unless it is a Marian that has two
            return getattr(whole.config, "share_encoder_decoder_embeddings", True)
        return whole.get_encoder().get_input_embeddings().weight is self.get_input_embeddings().weight

    def _tune_together(self, encoder: PretrainedEncoder) -> None:
        assert encoder.body is not None
        if rank := encoder.body.lora or self.body.lora:
            self.output.requires_grad_(False)
            for half in (encoder.body, self.body):
                if not half.lora:
                    half.add_adapters(rank)
        if self.shares_embeddings:
            encoder.get_input_embeddings().weight = self.get_input_embeddings().weight

    def max_target_length(self, source_length: int) -> int | None:
        used = max(source_length, 1) if self.is_causal else len(self.start_ids)
        return self.max_positions and self.max_positions - used + 1

    def optimizer_groups(self) -> list[condgen.ParameterGroup]:
        others = self.output, self.added_inputs, self.added_outputs
        return [self.body.group(parameter for module in others for parameter in module.parameters())]

    @torch.no_grad()
    def initialize(self) -> None:
        """Loads the weights, and refuses a model for which this class does not compute what transformers does."""
        whole, was_training = self.architecture.download(), self.training
        size, device = len(self.output.bias), self.output.bias.device
        ids = sample_ids(size, min(CHECKED_TOKENS, self.max_target_length(2) or CHECKED_TOKENS), whole)
        with self.architecture.checking():
            states = whole.get_input_embeddings()(ids[:, :2])
            logits = self._reference_logits(whole, states, ids)
            head = whole.get_output_embeddings()
            self.output.embedding.weight.copy_(head.weight)
            if (bias := getattr(whole, "final_logits_bias", head.bias)) is not None:
                self.output.bias.copy_(bias.flatten())
            self.body.load(whole.get_decoder())
            memory = condgen.Memory(states.to(device), torch.ones(1, 2, dtype=torch.bool, device=device))
            tokens = torch.cat([torch.tensor([[self.size]]), ids[:, 2:]], 1).to(device)
            found, state = [self.eval()(memory, tokens)], self.start(memory)
            for token in tokens[:, :_CHECKED_STEPS].split(1, dim=1):
                found.append((step := self.step(token, state)).log_probs)
                state = step.state
        self.train(was_training)
        wanted = torch.cat([logits, logits[:, :_CHECKED_STEPS]], 1) + self.logit_bias[:size].cpu()
        compared = ~torch.isin(torch.arange(size), self.stops.cpu())  # those are merged here
        ours = torch.cat(found, 1)[..., :size].cpu()
        self.architecture.expect_same(ours[..., compared].log_softmax(-1), wanted[..., compared].log_softmax(-1))

    def _reference_logits(self, whole: Any, states: Tensor, ids: Tensor) -> Tensor:
        """Those of transformers for the output `ids[:, 2:]`, after an input whose two embeddings are `states`."""
        if self.is_causal:
            return whole(input_ids=ids).logits[:, 1:]
        inputs = torch.cat([torch.tensor([self.start_ids]), ids[:, 2:]], 1)
        if self.detects_language:
            first, languages = whole(encoder_outputs=(states,), decoder_input_ids=inputs[:, :1]), self.languages.cpu()
            inputs[0, 1] = languages[first.logits[0, 0, languages].argmax()]
        return whole(encoder_outputs=(states,), decoder_input_ids=inputs).logits[:, len(self.start_ids) - 1 :]

    def forward(self, memory: condgen.Memory, tokens: Tensor) -> Tensor:
        return self._merge_stops(self._output_layer()(self._decode(memory, tokens)))

    def loss(self, memory: condgen.Memory, targets: condgen.Targets, smoothing: float) -> condgen.Loss:
        """Of several stop tokens, only the tokenizer's is trained on."""
        return self._output_layer().loss(self._decode(memory, targets.inputs), targets, smoothing)

    def start(self, memory: condgen.Memory) -> condgen.State:
        """`moving` becomes the cache of the output so far: [B, K, H, T, d] for each layer's keys and values."""
        return condgen.State(_SourceState(memory, memory.mask, (), self._output_layer().shortlist(memory)), ())

    def step(self, tokens: Tensor, state: condgen.State) -> condgen.Step:
        fixed, source = state.fixed, attention.Source()
        past = as_cache([(keys.flatten(0, 1), values.flatten(0, 1)) for keys, values in state.moving])
        if fixed.memory is None:
            starts = fixed.starts.expand_as(tokens).reshape(-1, 1)
            embedded = self._mark_task(self._look_up(tokens.reshape(-1, 1)), starts)
        else:
            embedded, fixed = self._embed(fixed.memory, tokens), fixed._replace(starts=tokens)
        step = self._causal_step if self.is_causal else self._cross_attending_step
        hidden, key_values, weights = step(embedded, past, fixed, source, tokens.size(1))
        hidden = (hidden[:, -1] * self.output_scale).unflatten(0, tokens.shape)
        moving = [tuple(part.unflatten(0, tokens.shape) for part in layer) for layer in from_cache(past)]
        return condgen.Step(
            self._merge_stops(fixed.shortlist.log_probs(hidden) if fixed.shortlist else self._output_layer()(hidden)),
            condgen.State(fixed._replace(memory=None, key_values=key_values), moving),
            attention=weights.unflatten(0, tokens.shape),
        )

    def _output_layer(self) -> OutputLayer:
        """`output`, with the rows of the added characters and with `logit_bias`."""
        if self.has_plain_output:
            return self.output
        return cached_in_search(self, self._extend_output) or self._extend_output()

    def _extend_output(self) -> OutputLayer:
        weight, bias, added = self.output.embedding.weight, self.output.bias, self.added_outputs
        if not added.offsets:
            return _ComputedOutput(weight, bias + self.logit_bias)
        rows = added(lambda ids: nn.functional.embedding(ids, weight))
        return _ComputedOutput(torch.cat([weight, rows]), torch.cat([bias, bias[added.ids[:, 0]]]) + self.logit_bias)

    def _merge_stops(self, log_probs: Tensor) -> Tensor:
        """Search knows one stop token, so that one gets the probability of them all."""
        if not self.has_several_stops:
            return log_probs
        ids = torch.arange(self.size, device=log_probs.device)
        total = log_probs.index_select(-1, self.stops).logsumexp(-1, keepdim=True)
        return torch.where(
            ids == self.stops[0], total, log_probs.masked_fill((ids[:, None] == self.stops).any(1), -torch.inf)
        )

    def _cross_attending_step(
        self, embedded: Tensor, past: Any, fixed: _SourceState, source: attention.Source, width: int
    ) -> tuple[Tensor, KeyValues, Tensor]:
        cross = as_cache(fixed.key_values)
        hidden = self.body.model(
            inputs_embeds=embedded,
            attention_mask=None if fixed.memory is None else additive(_causal(embedded)),
            encoder_hidden_states=embedded if fixed.memory is None else fixed.memory.states,  # unread once cached
            **self._memory_mask(fixed.mask.repeat_interleave(width, 0)),
            cache=require().EncoderDecoderCache(past, cross),
            source=source,
        ).last_hidden_state
        return hidden, fixed.key_values or _contiguous(from_cache(cross)), torch.stack(source.weights).mean(0)

    def _causal_step(
        self, embedded: Tensor, past: Any, fixed: _SourceState, source: attention.Source, width: int
    ) -> tuple[Tensor, KeyValues, Tensor]:
        prefix_mask, last = _split_last(fixed.mask)
        source.prompt = fixed.key_values
        if fixed.memory is not None:
            self._run_causal(fixed.memory.states, prefix_mask, cache := as_cache(()))
            source.prompt = _contiguous(from_cache(cache))
        prefix_mask, last = prefix_mask.repeat_interleave(width, 0), last.repeat_interleave(width, 0)
        source.prompt_mask = additive(prefix_mask[:, None, None])
        positions = self._within_limit(prefix_mask.sum(1, keepdim=True) + past.get_seq_length())
        hidden = self.body.model(inputs_embeds=embedded, position_ids=positions, cache=past, source=source)
        weights = torch.stack(source.weights).mean(0)
        weights = weights[:, :-1] + last * weights[:, -1:]
        return hidden.last_hidden_state, source.prompt, weights / weights.sum(1, keepdim=True)

    def _decode(self, memory: condgen.Memory, tokens: Tensor) -> Tensor:
        """The last hidden states [B, T, D] for whole targets."""
        embedded = self._embed(memory, tokens)
        if self.is_causal:
            mask = torch.cat([_split_last(memory.mask)[0], torch.ones_like(tokens, dtype=torch.bool)], dim=1)
            hidden = self._run_causal(torch.cat([memory.states, embedded], dim=1), mask, None)
        else:
            hidden = self._run_cross_attending(embedded, memory)
        return hidden[:, -tokens.size(1) :] * self.output_scale

    def _run_cross_attending(self, embedded: Tensor, memory: condgen.Memory) -> Tensor:
        return self.body.model(
            inputs_embeds=embedded,
            attention_mask=additive(_causal(embedded)),
            encoder_hidden_states=memory.states,
            **self._memory_mask(memory.mask),
            use_cache=False,
        ).last_hidden_state

    def _memory_mask(self, mask: Tensor) -> dict[str, Tensor]:
        """The cross-attention mask as a keyword argument. Whisper has none, but hands any on to `attention.attend`."""
        return {"memory_mask" if self.is_speech else "encoder_attention_mask": additive(mask[:, None, None])}

    def _run_causal(self, embedded: Tensor, mask: Tensor, cache: Any) -> Tensor:
        """A causal model's hidden states. Padding may stand anywhere in `mask` [B, L], and takes up no position."""
        return self.body.model(
            inputs_embeds=embedded.to(self.output.bias.dtype),
            attention_mask=additive(_causal(embedded) & mask[:, None, None]),
            position_ids=self._within_limit(mask.cumsum(1) - 1),
            cache=cache,
            use_cache=cache is not None,
        ).last_hidden_state

    def _embed(self, memory: condgen.Memory, tokens: Tensor) -> Tensor:
        """The embeddings of `tokens` [B, T], with the model's own beginning in place of the task's START.

        A causal model goes on directly from its prompt, so it begins with the memory's last position.
        """
        start = self._look_up(tokens.new_tensor(self.start_ids)).expand(len(tokens), -1, -1)
        if self.detects_language:
            language = self._look_up(self._detect_language(start[:, :1], memory))
            start = torch.cat([start[:, :1], language, start[:, 2:]], dim=1)
        if self.is_causal:
            last = (memory.states * _split_last(memory.mask)[1].unsqueeze(-1)).sum(1, keepdim=True)
            start = torch.where((last != 0).any(-1, keepdim=True), last, start)  # it is zero without an encoder
        return self._mark_task(torch.cat([start, self._look_up(tokens[:, 1:])], dim=1), tokens[:, :1])

    def _look_up(self, tokens: Tensor) -> Tensor:
        return self.added_inputs.embed(self.get_input_embeddings(), tokens)

    @torch.no_grad()
    def _detect_language(self, first: Tensor, memory: condgen.Memory) -> Tensor:
        """The language tokens [B, 1] that are the most probable after Whisper's `first` embedding."""
        logits = self._run_cross_attending(first, memory) @ self.output.embedding.weight[self.languages].T
        return self.languages[logits.argmax(-1)]

    def _mark_task(self, embedded: Tensor, starts: Tensor) -> Tensor:
        """Adds the task's embedding, in units of the tokens' own. It is zero, and frozen, if there is one task."""
        return embedded + NEW_ROW_GAIN * self.task_embedding(starts - self.size) * embedded.detach().std(
            -1, keepdim=True
        )

    def _within_limit(self, positions: Tensor) -> Tensor:
        """Clamps positions to the model's. That moves only padding, since longer texts have been refused."""
        return positions.clamp(0, self.max_positions and self.max_positions - 1)


class _ComputedOutput(OutputLayer):
    """An output layer whose weights are computed from parameters, and so are none themselves."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        nn.Module.__init__(self)
        allowed = torch.ones_like(bias, dtype=torch.bool)
        vars(self).update(embedding=SimpleNamespace(weight=weight), bias=bias, allowed=allowed)


def _start_ids(tokenizer: ModelTokenizer, language: int | None) -> list[int]:
    """The tokens that the model's own outputs begin with, for the token of a `language`."""
    architecture, before = tokenizer.architecture, tokenizer.template.ids_before
    if architecture.family == "causal":
        return before[:1] or [tokenizer.stop]
    if architecture.family == "speech":
        task = [language or 0, tokenizer.tokens.index("<|transcribe|>")] if tokenizer.languages else []
        return [tokenizer.tokens.index("<|startoftranscript|>"), *task, tokenizer.tokens.index("<|notimestamps|>")]
    config = architecture.config()
    if language is None:
        return [config.decoder_start_token_id, *before]
    if config.model_type == "mbart":  # it starts from a target's last token: the language, or for mBART-50 the stop
        return [tokenizer.stop, language] if before else [language]
    return [config.decoder_start_token_id, language]


def _causal(x: Tensor) -> Tensor:
    """For `x` [B, T, D], which positions each may attend to: [1, 1, T, T]."""
    return x.new_ones(1, 1, x.size(1), x.size(1), dtype=torch.bool).tril()


def _split_last(mask: Tensor) -> tuple[Tensor, Tensor]:
    """`mask` [B, S] as two: all its real positions but the last, and the last."""
    last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    return mask & ~last, last


def _contiguous(key_values: KeyValues) -> KeyValues:
    """The keys and values, converted once to the layout and precision in which attention reads them."""
    dtype = torch.promote_types(key_values[0][0].dtype, torch.float32)
    return [(keys.to(dtype).contiguous(), values.to(dtype).contiguous()) for keys, values in key_values]
