"""Inputs that are unlike the training data: a model adapts them, splits them, or refuses them."""

import io
import json
import random
import shutil

import numpy as np
import pytest

import condgen
from condgen.config.facts import DataFacts
from condgen.data.language import separator, split_sentences
from toy import PAIRS, STORED, tiny_config, untrained, write_lines

SENTENCES = ["eins zwei drei.", "vier fünf?", "sechs eins"]
PARAGRAPH = " ".join(SENTENCES)
TRANSLATION = "one two three four five six one"


def facts_of(pairs, **changes):
    config = tiny_config(data={"train": pairs[2:], "dev": pairs[:2]}) | changes
    return condgen.prepare(config).model.facts["main"]


def test_paragraph_is_translated_whole_by_default(trained, model, here, cli, caplog):
    joined, blank = model.generate(["{} {}\n\n{}".format(*SENTENCES), ""])
    assert (joined.text, blank.text) == ("one two three four five\n\nsix one", "")
    assert joined.log_prob == pytest.approx(sum(output.log_prob for output in model.generate(SENTENCES)), abs=1e-4)
    assert model.evaluate([PARAGRAPH], [TRANSLATION], metrics=["exact_match"]).scores["exact_match"] == 100
    path = write_lines(here / "in.txt", ["eins zwei", PARAGRAPH])
    assert cli("generate", trained, path).splitlines() == ["one two", TRANSLATION]
    assert not caplog.text
    assert "pieces" not in cli("generate", trained, path, "--no-sentences", "--json")


def test_exported_model_splits_alike(trained, here):
    condgen.export(trained, "onnx", format="onnx")
    assert condgen.load("onnx").generate([PARAGRAPH.title()])[0].text == TRANSLATION


def test_joined_output_is_scored_and_explained_piece_by_piece(model):
    (output,) = model.generate([PARAGRAPH], details=True)
    assert model.score([PARAGRAPH], [output]) == pytest.approx([output.log_prob], abs=1e-4)
    assert model.log_probs([PARAGRAPH], [output]).tolist() == pytest.approx([output.log_prob], abs=1e-4)
    assert "".join(detail.text for detail in output.details) == TRANSLATION
    attention = np.array([detail.attention for detail in model.explain(PARAGRAPH, output).details])
    assert attention == pytest.approx(np.array([detail.attention for detail in output.details]), abs=1e-4)
    assert (attention.shape, attention[:4, 4:].sum(), attention[4:, :4].sum()) == ((10, 10), 0, 0)


def test_n_best_of_a_paragraph_are_the_best_combinations(model):
    first, second = (output.n_best for output in model.generate(SENTENCES[:2], n_best=4))
    expected = sorted(((a.score + b.score) / 2 for a in first for b in second), reverse=True)[:4]
    (output,) = model.generate([" ".join(SENTENCES[:2])], n_best=4)
    assert [best.score for best in output.n_best] == pytest.approx(expected, abs=1e-4)


def test_prefix_and_phrases_hold_of_a_whole_paragraph(model):
    (output,) = model.generate([condgen.Example(PARAGRAPH, prefix="one", require=("five", "six"))])
    assert output.text == TRANSLATION
    assert "five five" in model.generate([PARAGRAPH], require=["five five"])[0].text


@pytest.mark.parametrize(
    ("target", "piecewise"),
    [
        (lambda text: text, True),
        (lambda text: text.split()[0], False),
        (lambda text: json.dumps({"words": text}), False),
        (lambda text: f"SELECT {text} FROM t", False),
        (lambda text: " ".join(random.Random(text).choices(["yes", "no"], k=random.Random(text).randint(2, 9))), False),
    ],
    ids=["translations", "summaries", "records", "code", "replies"],
)
def test_only_outputs_that_follow_their_inputs_are_split(target, piecewise):
    assert facts_of([(source, target(text)) for source, text in PAIRS[:60]]).piecewise is piecewise


def test_model_for_two_sentences_takes_two_at_a_time():
    pairs = [(f"{source}! Eins.", f"{target}! One.") for source, target in PAIRS[:40]]
    model = untrained(tiny_config(data={"train": pairs[2:], "dev": pairs[:2]}))
    outputs = model.generate(["Eins! Zwei.", "Eins! Zwei. Drei! Vier. Eins."], max_length=2)
    assert [len(output.pieces) for output in outputs] == [0, 3]


def test_sentences_are_refused_for_other_inputs_and_unknown_languages(model):
    with pytest.raises(condgen.CondgenError, match="'german' is no language's code"):
        model.generate(["eins"], sentences="german")
    for sentences in (True, False):
        with pytest.raises(condgen.CondgenError, match="half of a surrogate pair"):
            model.generate(["eins \ud83d"], sentences=sentences)
    with pytest.raises(condgen.CondgenError, match="reads one text"):
        condgen.load(STORED / "image").generate([], sentences=True)


def test_splitting_follows_the_language_and_joining_the_script():
    assert split_sentences("Er kam am 3. Mai. Gut.", "DE-at") == ["Er kam am 3. Mai. ", "Gut."]
    assert split_sentences("Er kam am 3. Mai. Gut.") == ["Er kam am 3. Mai. ", "Gut."]
    assert split_sentences("a dog runs . mr. fox sleeps .") == ["a dog runs . ", "mr. fox sleeps ."]
    assert split_sentences("She is 25. He is 30.") == ["She is 25. ", "He is 30."]
    assert split_sentences("개가 짖었다\n여우가 웃었다") == ["개가 짖었다\n", "여우가 웃었다"]
    assert split_sentences('"It rains. We stay."') == ['"It rains. ', 'We stay."']
    for whole in ("we open at 9 a.m. on monday.", "Mit ca. 20 Hunden bzw. Katzen.", "A line that\nis wrapped."):
        assert split_sentences(whole) == [whole]
    assert (separator("你好。", "Hello. "), separator("Hello.", "你好。")) == ("", " ")


def test_length_limit_follows_the_input():
    short = [(" ".join(source.split()[:2]), "one") for source, _ in PAIRS[:40]]
    model = untrained(tiny_config(data={"train": short[2:], "dev": [("eins", "one")]}))

    def never_stop(scores, hypotheses):
        scores[..., 1] -= 50
        return scores

    usual, long = model.generate(["eins zwei", "eins " * 25], rule=never_stop, beam=1)
    assert (len(usual.tokens), len(long.tokens) > 50) == (7, True)
    assert DataFacts(longest_target=3, longest_source=750, piecewise=True, cut="").output_limit(750) > 448


def test_commands_tell_of_a_cut(trained, here, cli, caplog):
    cli("generate", trained, write_lines(here / "in.txt", ["eins zwei", "eins zwei drei vier"]), "--max-length", 3)
    assert "1 output was cut off at the length limit; the first is for" in caplog.text
    assert "in.txt:2" in caplog.text
    cli("evaluate", trained, "--max-length", 2)
    assert "outputs were cut off" in caplog.text


def test_capitals_are_lowered_only_if_the_data_had_none(model):
    assert model.generate(["Eins Zwei Drei"])[0].text == "one two three"
    assert model.score(["Eins Zwei"], ["one two"]) == model.score(["eins zwei"], ["one two"])
    assert facts_of([*PAIRS[:40], ("Eins", "one")]).lowercase == []


@pytest.mark.parametrize("tokenizer", ["subwords", "words"])
def test_capitals_are_read_in_the_case_of_the_training_data(tokenizer):
    def featurizer(texts):
        (fitted := condgen.TextFeaturizer(options)).fit(texts * 50)
        (loaded := condgen.TextFeaturizer(options)).load(fitted.save())
        return loaded

    options, text = condgen.TextOptions(tokenizer=tokenizer), "Zwei Männer spielen Fußball in den USA."
    usual, shouted = featurizer([text, "Da sind zwei"]), featurizer([text, "ZWEI FRAUEN"])
    assert usual.featurize(text.upper())["tokens"].tolist() == usual.featurize(text)["tokens"].tolist()
    assert "".join(usual.texts("XQZ VVK")).strip() == "XQZ VVK"  # no case makes these known
    assert "".join(shouted.texts(text.upper())).strip() == text.upper()


@pytest.fixture(scope="module")
def matches():
    rows = [
        ({"home": f"H{n}", "home score": n, "away score": n + 1} | ({"venue": "Park"} if n % 2 else {}), "H won")
        for n in range(12)
    ]
    return untrained(tiny_config(data={"train": rows[2:], "dev": rows[:2]}, encoder={"type": "table"}))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"home": "A", "home score": 7}, "input 1: the input has no value for 'away score', which every training row"),
        ({"home": "A", "home score": 7, "away score": ""}, "no value for 'away score'"),
        ({"home": "A", "home score": 7, "away scor": 8}, "Is 'away scor' misspelt"),
        ({"home": "A", "home score": 7, "away score": 8, "veneu": "Park"}, "Did you mean 'venue'"),
        ({}, "no value for 'away score'"),
        ("{}", "no value for 'away score', 'home', 'home score'"),
    ],
)
def test_table_that_lacks_a_field_of_every_training_row_is_refused(matches, table, message):
    for call in (matches.generate, lambda inputs: matches.score(inputs, ["H won"])):
        with pytest.raises(condgen.CondgenError, match=message):
            call([table])


def test_table_may_lack_a_field_that_some_training_rows_lacked(matches):
    assert matches.generate([{"home": "A", "home score": 7, "away score": 8}], min_length=1)[0].tokens


def test_markup_on_standard_input_is_refused(trained, cli, monkeypatch):
    subtitles = b"1\n00:00:01,000 --> 00:00:02,000\neins zwei\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(subtitles)))
    assert "looks like SRT subtitles" in cli("generate", trained, status=2)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(subtitles)))
    assert cli("generate", trained, "--format", "lines").endswith("one two\n")


def test_final_marks_are_kept_if_any_row_has_one():
    pairs = [(f"{source} {number}", target) for number in range(5) for source, target in PAIRS]
    assert facts_of(pairs).unpunctuated
    assert not facts_of([*pairs, ("eins?", "one")]).unpunctuated


def test_stored_model_is_split_only_if_it_translates(here):
    shutil.copytree(STORED.with_name("format-2") / "transformer", "model")
    manifest = json.loads((path := here / "model/condgen.json").read_text())
    manifest["data"]["main"]["single_sentences"] = True
    for metric, pieces in (("bleu", 2), ("exact_match", 0)):
        manifest["config"]["tasks"]["main"]["metrics"] = [{"type": metric}]
        path.write_text(json.dumps(manifest))
        assert len(condgen.load("model").generate(["Eins zwei. Drei."])[0].pieces) == pieces
