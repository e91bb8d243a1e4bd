import math
from collections import Counter

import pytest

import condgen
from toy import PAIRS, tiny_config, untrained

TEXTS = [target for _, target in PAIRS[:60]]
WORDS = ["one", "two", "three", "four", "five", "six", "<unk>", "STOP"]


def language_model(folder, decoder, **train):
    data = {"train": TEXTS, "dev": ["one two"], "drop_overlap": False}
    config = {"data": data, "encoder": "none", "decoder": {"tokenizer": "words", **decoder}, "train": train}
    condgen.train(config, folder, progress=False)
    return condgen.load(folder)


def trigrams(text):
    words = ["", "START", *text.split(), "STOP"]
    return list(zip(words, words[1:], words[2:], strict=False))


def test_trigram_equals_kneser_ney_written_out(tmp_path):
    counts = {3: Counter(gram for text in TEXTS for gram in trigrams(text))}
    for order in (2, 1):
        counts[order] = Counter(gram[1:] for gram in counts[order + 1])

    def q(gram):
        if not gram:
            return 1 / len(WORDS)
        after = [count for other, count in counts[len(gram)].items() if other[:-1] == gram[:-1]]
        if not after:
            return q(gram[1:])
        return (max(counts[len(gram)][gram] - 0.75, 0) + 0.75 * len(after) * q(gram[1:])) / sum(after)

    texts = ["one one one two", "six five", "new two", TEXTS[0]]
    expected = [sum(math.log(q(gram)) for gram in trigrams(text)) for text in texts]
    assert language_model(tmp_path, {"type": "trigram"}).score(None, texts) == pytest.approx(expected, rel=1e-5)


def test_loglinear_equals_its_sum_of_feature_weights(tmp_path):
    model = language_model(tmp_path, {"type": "loglinear", "min_count": 1}, steps=20)
    task = model.task()
    decoder, size = task.decoder, task.codec.size
    tables = [
        dict(zip(t.keys.tolist(), t.weight.tolist(), strict=True))
        for t in (decoder.bigrams, decoder.skips, decoder.trigrams)
    ]
    ids, expected = [0, task.codec.start, *task.codec.tokenizer.encode("two two six"), 1], 0
    for a, b, token in zip(ids, ids[1:], ids[2:], strict=False):
        features = list(zip(tables, (b, a, a * size + b), strict=True))
        odds = {
            y: math.exp(decoder.bias[y].item() + 8 * sum(t.get(u * size + y, 0) for t, u in features))
            for y in range(1, size - 1)
        }
        expected += math.log(odds[token] / sum(odds.values()))
    assert all(any(table.values()) for table in tables)
    assert model.score(None, ["two two six"]) == pytest.approx([expected], rel=1e-5)


@pytest.mark.parametrize("decoder", ["trigram", "loglinear", "feedforward", "gru"])
def test_any_decoder_is_a_language_model_whose_search_agrees_with_scoring(decoder, tmp_path):
    model = language_model(tmp_path, {"type": decoder}, steps=10)
    (found,) = model.generate([None])
    assert model.score(None, [found]) == pytest.approx([found.log_prob], abs=1e-4)
    assert model.evaluate(None, TEXTS).scores["perplexity"] < len(WORDS)


@pytest.mark.parametrize("attention", ["none", "multihead"])
def test_feedforward_sees_the_input_and_only_its_window(attention):
    model = untrained(tiny_config(decoder={"type": "feedforward", "window": 2, "attention": attention}))
    a, b, c, d = model.score(["eins"] * 4, ["one two six", "one two six six", "five two six", "five two six six"])
    assert b - a == pytest.approx(d - c)
    assert model.score(["zwei"], ["one two six"]) != pytest.approx([a])
