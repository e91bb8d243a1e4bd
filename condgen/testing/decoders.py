"""The contract of a decoder."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from condgen.interfaces.decoder import Decoder, Targets
from condgen.interfaces.encoder import Memory, Slots
from condgen.interfaces.language_model import Survivors, map_tensors
from condgen.interfaces.tokens import PAD, STOP, Vocabulary
from condgen.model.network import make_vocabulary
from condgen.testing.expectations import RANDOM_IN_EVAL, UNSAVED, copy_weights, expect, expect_gradients, expect_same
from condgen.testing.tokenizers import TEXTS, check_tokenizer

_TOKENS = 11  # the ids that the checks use


def check_decoder(component: Any, options: Any) -> None:
    vocabulary = Vocabulary(_TOKENS + 1, (PAD, _TOKENS))
    if (tokenizer := component.make_tokenizer(options)) is not None:
        check_tokenizer(tokenizer, lambda: component.make_tokenizer(options), TEXTS)
        vocabulary = make_vocabulary(tokenizer, tasks=1)
    decoder, start = component(options, vocabulary), vocabulary.size - 1
    outputs = torch.tensor([[3, 4, 5, 3, 4, STOP], [6, 7, STOP, 0, 0, 0], [8, 3, 9, 10, STOP, 0]])
    targets = Targets(outputs.roll(1, 1).index_fill(1, torch.tensor([0]), start) * (outputs > 0), outputs, outputs > 0)
    decoder.fit([targets, targets])
    decoder.eval()
    memory, tokens = _memory(decoder), targets.inputs
    log_probs = decoder(memory, tokens)
    _check_distribution(log_probs, tokens, vocabulary)
    expect_same([log_probs], [decoder(memory, tokens)], RANDOM_IN_EVAL)
    _check_independence(decoder, memory, tokens, log_probs)
    _check_stepping(decoder, memory, tokens)
    loss, plain = decoder.loss(memory, targets, 0.0), Decoder.loss(decoder, memory, targets, 0.0)
    expect_same(
        [loss.total, loss.nll, loss.tokens],
        [plain.total, plain.nll, plain.tokens],
        "'loss' disagrees with 'forward'. Return sums over the real positions, STOP included, and not means.",
    )
    rebuilt = component(options, vocabulary).eval()
    copy_weights(decoder, rebuilt)
    expect_same([log_probs], [rebuilt(memory, tokens)], UNSAVED)
    loss = decoder.train().loss(memory, targets, 0.1)
    expect_gradients(decoder, sum(loss.auxiliary.values(), loss.total))


def _memory(decoder: Decoder) -> Memory:
    mask = torch.arange(5) < torch.tensor([[2], [5], [3]])
    slots = Slots(torch.tensor([[3, 4, 0], [6, 7, 6], [9, 0, 0]]), torch.tensor([[0, 1, 0], [0, 2, 4], [1, 0, 0]]))
    return Memory(torch.randn(3, 5, decoder.memory_width), mask, slots=slots if decoder.copies else None)


def _check_distribution(log_probs: Tensor, tokens: Tensor, vocabulary: Vocabulary) -> None:
    wanted = (*tokens.shape, vocabulary.size)
    expect(
        log_probs.shape in (wanted, (*tokens.shape, vocabulary.size - 1)),  # START may be left out
        f"'forward' gave the shape {tuple(log_probs.shape)}, not [B, T, vocabulary.size] = {wanted}.",
    )
    expect_same(
        [log_probs.exp().sum(-1)],
        [torch.ones(tokens.shape)],
        "'forward' must give log-probabilities. End it with log_softmax.",
    )
    expect(
        log_probs[..., [id for id in vocabulary.banned if id < log_probs.size(2)]].isneginf().all(),
        "Padding or START has some probability. Give vocabulary.banned logits of -inf, as condgen.nn.OutputLayer does.",
    )


def _check_independence(decoder: Decoder, memory: Memory, tokens: Tensor, log_probs: Tensor) -> None:
    for length in range(1, tokens.size(1)):
        other = torch.cat([tokens[:, :length], 3 + tokens[:, length:] % 7], dim=1)
        expect_same(
            [log_probs[:, :length]],
            [decoder(memory, other)[:, :length]],
            "The decoder peeks: a later token changes an earlier prediction. Use a causal mask, or one direction.",
        )
    noisy = torch.where(memory.mask.unsqueeze(-1), memory.states, 9 * torch.randn_like(memory.states))
    expect_same(
        [log_probs],
        [decoder(replace(memory, states=noisy), tokens)],
        "The memory's padding changes the output. Attend only where memory.mask is true.",
    )
    for row in range(len(tokens)):
        alone, prefix = map_tensors(lambda tensor: tensor[row : row + 1], (memory, tokens))  # noqa: B023
        expect_same(
            [log_probs[row]],
            [decoder(alone, prefix)[0]],
            "Batch mates change the output. Take no statistic over dimension 0, and check batch_first.",
        )


def _check_stepping(decoder: Decoder, memory: Memory, tokens: Tensor) -> None:
    """Follows two hypotheses for each input as a search would: swapping them at each step, then dropping an input."""
    prefixes, state = tokens[:, None, :1], decoder.start(memory)  # [B, K, T]
    for length in range(5):
        step = decoder.step(prefixes[..., -1], state)
        wanted = torch.stack([decoder(memory, prefix)[:, -1] for prefix in prefixes.unbind(1)], dim=1)
        expect_same(
            [step.log_probs],
            [wanted],
            f"'step' disagrees with 'forward' at token {length + 1}. Both must compute the same, with all that a "
            "hypothesis has for itself in state.moving as [B, K, ...], and the rest in state.fixed as [B, ...].",
        )
        kept = torch.tensor([2, 0]) if length == 2 else None
        if kept is not None:
            memory, prefixes = map_tensors(lambda tensor: tensor[kept], (memory, prefixes))  # noqa: B023
        parents = torch.tensor([min(length, 1), 0]).repeat(len(prefixes), 1)
        state = step.state.select(Survivors(parents, kept))
        prefixes = torch.cat([prefixes[:, parents[0]], torch.randint(3, _TOKENS, (len(prefixes), 2, 1))], dim=-1)
