"""The rule that sizes a model to its data and its budget."""

import itertools

import pytest

import condgen
from toy import PAIRS, WORDS

MANY = [
    (" ".join(words), " ".join(WORDS[word] for word in words))
    for words in itertools.islice(itertools.product(WORDS, repeat=5), 2550)
]


def configured(*, encoder="text", decoder="lstm", pairs=MANY[::5], **train):
    data = {"train": pairs[10:], "dev": pairs[:10]}
    return {"data": data, "encoder": encoder, "decoder": decoder, "train": {"device": "cpu", **train}}


def chosen(config):
    """The encoder's width, the decoder's, and the settings under `train`, as `check` prints them."""
    found = condgen.check(config)["config"]
    return found["encoders"]["main"].get("hidden"), found["decoders"]["main"]["hidden"], found["train"]


@pytest.fixture
def ample(monkeypatch):
    """Lets 500 pairs stand for a large corpus."""
    monkeypatch.setattr("condgen.training.sizing._AMPLE_PAIRS", 500)
    monkeypatch.setattr("condgen.training.sizing._MOST_EPOCHS_COUNTED", 1000)


@pytest.mark.parametrize(("epochs", "width"), [(2, 160), (250, 192), (500, 256)])
def test_a_longer_run_gets_a_wider_model_and_more_dropout(epochs, width, ample):
    encoder, decoder, train = chosen(configured(epochs=epochs))
    assert (encoder, decoder, train["epochs"]) == (width, width, epochs)
    assert train["dropout_growth"] == pytest.approx(0.15 * (width / 256) ** 2, abs=0.001)


def test_a_small_corpus_keeps_a_narrow_model_and_the_full_dropout_and_vocabulary():
    config = condgen.check(configured(epochs=100))["config"]
    assert config["decoders"]["main"]["hidden"] == 160
    assert (config["train"]["dropout_growth"], config["decoders"]["main"]["tokenizer"].get("size")) == (0.15, None)


def test_without_a_budget_the_epochs_follow_from_the_pairs():
    assert chosen(configured(pairs=MANY))[2]["epochs"] == 24
    assert chosen(configured(pairs=MANY[:110]))[2]["epochs"] == 40


def test_several_references_for_an_input_mean_fewer_epochs(monkeypatch):
    monkeypatch.setattr("condgen.training.sizing._FEWEST_PAIRS_READ", 0)
    apart = [(source, f"{target} {word}") for word in "abcd" for source, target in MANY[10:210]]
    assert chosen(configured(pairs=MANY[:810]))[2]["epochs"] == 28
    assert chosen(configured(pairs=MANY[:10] + apart))[2]["epochs"] == 14


def test_minutes_and_steps_are_budgets_too(ample):
    assert [chosen(configured(minutes=minutes))[1] for minutes in (0.1, 600)] == [160, 256]
    assert [chosen(configured(steps=steps))[1] for steps in (10, 100_000)] == [160, 256]
    assert chosen(configured(minutes=600, epochs=2))[1] == 160


def test_a_width_that_is_given_turns_the_choice_off():
    assert chosen(configured(encoder={"type": "text", "hidden": 64}, epochs=2))[:2] == (64, 256)


def test_a_narrow_decoder_gets_fewer_subwords_unless_it_names_their_number(ample):
    def size(decoder, epochs):
        found = condgen.check(configured(decoder=decoder, epochs=epochs))["config"]
        return found["decoders"]["main"]["tokenizer"].get("size")

    assert size("lstm", 2) < size("lstm", 250)
    assert size("lstm", 500) is None
    assert size({"type": "lstm", "tokenizer": {"size": 400}}, 2) == 400


def test_a_resumed_run_keeps_its_sizes_under_another_budget(tmp_path):
    class Stop(condgen.Callback):
        def on_update(self, update):
            return True

    def run(name, *callbacks, **train):
        config = configured(pairs=PAIRS[:60], precision="fp32", **train)
        return condgen.train(config, tmp_path / name, resume=True, callbacks=callbacks, progress=False)

    first = run("resumed", steps=2)
    later = run("resumed", Stop(), steps=100_000)
    assert later.config.decoders == first.config.decoders and later.config.encoders == first.config.encoders
    assert later.config.train.dropout_growth == first.config.train.dropout_growth


def test_records_get_more_epochs_and_the_full_dropout(ample):
    train = chosen(configured(pairs=[(source, {"words": len(target)}) for source, target in MANY]))[2]
    assert (train["epochs"], train["dropout_growth"]) == (28, 0.15)
