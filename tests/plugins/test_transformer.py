import pytest
import torch
from torch import nn

import condgen
from condgen_transformer.transformer import TransformerDecoder, TransformerEncoder
from toy import PAIRS, batch_of, tiny_config, untrained

SMALL = {"type": "transformer", "layers": 1}


def test_both_halves_keep_the_contract():
    condgen.testing.check(TransformerEncoder, ["a", "a b c d e f g"], hidden=16)
    condgen.testing.check(TransformerDecoder, hidden=16)


def test_a_decoder_layer_equals_torchs_own():
    task = untrained(tiny_config(encoder=SMALL, decoder=SMALL)).task()
    decoder, batch = task.decoder, batch_of(task, PAIRS[:5])
    (ours,), memory = decoder.layers, task.memory(batch)
    plain = nn.TransformerDecoderLayer(16, 4, 32, 0.0, batch_first=True, norm_first=True, dtype=torch.float64)
    plain.norm1, plain.norm2, plain.norm3 = ours.query_key_value[0], ours.cross_query[0], ours.feedforward[0]
    plain.linear1, plain.linear2 = ours.feedforward[1], ours.feedforward[3]
    plain.self_attn.in_proj_weight = ours.query_key_value[1].weight
    plain.multihead_attn.in_proj_weight.data = torch.cat([ours.cross_query[1].weight, decoder.memory_key_values.weight])
    plain.self_attn.out_proj.weight, plain.multihead_attn.out_proj.weight = (
        ours.self_output.weight,
        ours.cross_output.weight,
    )
    tokens = batch.targets.inputs
    angles = torch.arange(tokens.size(1))[:, None] / 10_000 ** (torch.arange(8).double() / 7)
    x = decoder.embedding(tokens) + 0.3 * torch.cat([angles.sin(), angles.cos()], -1)
    future = torch.ones(tokens.size(1), tokens.size(1), dtype=torch.bool).triu(1)
    expected = plain(x, memory.states, future, memory_key_padding_mask=~memory.mask)
    torch.testing.assert_close(decoder(memory, tokens), decoder.output(decoder.norm(expected)))


@pytest.mark.parametrize("halves", [("encoder", "decoder"), ("encoder",), ("decoder",)])
def test_it_learns_alone_and_beside_an_rnn(halves, tmp_path):
    data = {"train": PAIRS[20:], "dev": PAIRS[:20]}
    config = tiny_config(data=data, width=32, steps=150, batch_tokens=200, dropout=0, **dict.fromkeys(halves, SMALL))
    assert condgen.train(config, tmp_path, progress=False).evaluate(split="dev").scores["bleu"] > 80
