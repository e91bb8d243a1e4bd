import random
import re
import string
from itertools import product

import pytest
import torch

import condgen
from equations import assert_same_values_and_gradients
from toy import batch_of, tiny_config, untrained

LETTERS = {"train": [("a b x", "x y"), ("c y", "y"), ("b a", "x x y")], "dev": [("a", "x")]}
PAIRS = [("a Q x R", "Q x R y"), ("c", "y"), ("Z Z y", "Z y")]
SOURCES = [source for source, _ in PAIRS]


@pytest.fixture(scope="module", params=product([False, True], repeat=2), ids=str)
def copier(request):
    decoder = {"copy": True, "coverage": request.param[0], "input_feeding": request.param[1]}
    return untrained(tiny_config(data=LETTERS, width=8, decoder=decoder), spread=0.6)


def test_stepping_equals_whole_sequence_scoring_and_sums_to_one(copier):
    task = copier.task()
    batch = batch_of(task, PAIRS)
    steps = [task.start(batch)]
    for tokens in batch.targets.inputs[:, 1:].split(1, dim=1):
        steps.append(task.step(tokens, steps[-1].state))
    whole, real = task.decoder(task.memory(batch), batch.targets.inputs), batch.targets.mask
    torch.testing.assert_close(torch.cat([step.log_probs for step in steps], dim=1)[real], whole[real])
    torch.testing.assert_close(whole.exp().sum(-1), torch.ones_like(whole[..., 0]))
    assert whole[1, :, task.codec.size + 1 :].isneginf().all()  # the unseen words of its batch mates


def test_fused_loss_equals_the_plain_one(copier):
    task = copier.task()
    batch = batch_of(task, PAIRS)
    assert_same_values_and_gradients(task(batch).total, -task.score(batch).sum(), task.parameters())


def test_wide_beam_finds_the_best_output_among_copied_words(copier):
    texts = [" ".join(words) for length in range(3) for words in product(["x", "y", "?", "Z"], repeat=length)]
    (found,) = copier.generate(["Z y"], beam=100, max_length=2, length_penalty=0)
    assert found.log_prob == pytest.approx(max(copier.score(["Z y"] * len(texts), texts)))


def test_batch_mates_change_nothing(copier):
    together, apart = (copier.generate(SOURCES, beam=3, batch_size=size) for size in (64, 1))
    assert [each.text for each in together] == [each.text for each in apart]
    assert copier.score(SOURCES, together) == pytest.approx([each.log_prob for each in apart])


def test_coverage_loss_is_the_attention_paid_again():
    task = untrained(tiny_config(data=LETTERS, width=8, decoder={"coverage": True})).task()
    batch = batch_of(task, PAIRS[:1])
    step, covered, expected = task.start(batch), 0, 0
    for tokens in [*batch.targets.inputs[:, 1:].split(1, dim=1), None]:
        expected += torch.minimum(step.attention, covered + 0 * step.attention).sum()
        covered = covered + step.attention
        step = tokens is not None and task.step(tokens, step.state)
    torch.testing.assert_close(task(batch).auxiliary["coverage"], expected)


@pytest.mark.parametrize("encoder", ["text", "table"])
@pytest.mark.parametrize(("tokenizer", "steps"), [("words", 40), ("subwords", 130)])
def test_unseen_names_and_numbers_come_out_exactly(encoder, tokenizer, steps, tmp_path):
    rng = random.Random(0)

    def pair(name, number):
        source = {"who": name, "age": number} if encoder == "table" else f"{name} ist {number} Jahre alt"
        return source, f"aged {number} is {name} today"

    pairs = [
        pair("".join(rng.sample(string.ascii_lowercase, rng.randint(3, 7))).title(), rng.randrange(1, 3000))
        for _ in range(600)
    ]
    config = tiny_config(
        data={"train": pairs[10:], "dev": pairs[:10]},
        width=48,
        encoder={"type": encoder, "tokenizer": tokenizer},
        decoder={"copy": True, "tokenizer": tokenizer},
        steps=steps,
        batch_tokens=200,
        warmup=10,
        dropout=0,
    )
    model = condgen.train(config, tmp_path, progress=False)
    for name, number in (("Quwych", 70419), ("Jhoc", 3088), ("Ñacho", 5)):
        assert {name, str(number)} <= set(model.generate([pair(name, number)[0]])[0].text.split())


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("play sabrina 66 now", '{"artist": "sabrina", "count": "66"}'),
        ("play sabrina 66 now", "artist=sabrina\n[66]"),
        ('{"artist":"sabrina"} (66 times)', "it is sabrina 66"),
    ],
)
def test_value_has_the_tokens_of_its_slots_whatever_stands_before_it(source, target):
    data = {"train": [(source, target), ("sab rina", "sab a brina")] * 20, "dev": [("a", "b")]}
    codec = condgen.prepare(tiny_config(data=data, decoder={"copy": True, "tokenizer": "subwords"})).model.codec()
    (item,) = codec.encode([condgen.Example(source)])
    ids = codec.with_target(item, target).target[:-1]
    copied = [id for id in ids if id in item.slots[0]["tokens"]]
    assert codec.decode(item, ids) == target
    assert {"sabrina", "66"} <= set(re.findall("sabrina|66", codec.decode(item, copied)))


def test_banned_phrase_cannot_be_spelt_with_the_joiner():
    data = {"train": [("a b", "a-b"), ("b", "b")] * 2, "dev": [("a", "b")]}
    model = untrained(tiny_config(data=data, decoder={"copy": True, "tokenizer": "subwords"}))
    joined = model.codec().tokenizer.encode_for_copying("a-b", "a b")

    def pull(scores, hypotheses):
        scores[..., [*joined, 1][min(hypotheses.tokens.size(2), len(joined))]] += 100
        return scores

    assert model.generate(["a b"], rule=pull, beam=1)[0].text == "a-b"
    assert not re.search(r"\ba-b\b", model.generate(["a b"], rule=pull, beam=1, ban="a-b")[0].text)
