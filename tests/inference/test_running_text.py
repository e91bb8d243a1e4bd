"""Inputs that are not like the training data's: paragraphs, and text in capitals."""

import pytest

import condgen
from condgen.data.language import join_sentences, split_sentences
from toy import PAIRS, STORED, tiny_config, write_lines

SENTENCES = ["eins zwei drei!", "vier fünf?", "sechs eins"]


def test_paragraph_gets_a_warning_and_sentences_does_them_all(trained, here, cli, caplog):
    model, text = condgen.load(trained), "{} {}\n\n{}".format(*SENTENCES)
    apart = model.generate(SENTENCES)
    joined, blank = model.generate([text, ""], sentences=True)
    assert (joined.text, blank.text) == ("{} {}\n\n{}".format(*(each.text for each in apart)), "")
    assert (joined.log_prob, caplog.text) == (pytest.approx(sum(each.log_prob for each in apart), abs=1e-4), "")
    path = write_lines(here / "in.txt", ["eins", " ".join(SENTENCES)])
    assert cli("generate", trained, path, "--sentences").splitlines()[1] == " ".join(each.text for each in apart)
    cli("generate", trained, path)
    assert "in.txt:2: This input has several sentences" in caplog.text


@pytest.mark.parametrize(("ending", "words"), [("! Eins.", 6), (" eins zwei", 1)], ids=["paragraphs", "summaries"])
def test_model_for_paragraphs_or_for_summaries_gives_no_warning(ending, words, caplog):
    pairs = [(source + ending, " ".join(target.split()[:words])) for source, target in PAIRS[:40]]
    condgen.prepare(tiny_config(data={"train": pairs[2:], "dev": pairs[:2]})).model.generate(["eins zwei! Eins."])
    assert not caplog.text


def test_sentences_refuses_what_is_for_a_whole_output(model):
    with pytest.raises(condgen.CondgenError, match="'n_best' is for a whole output"):
        model.generate(["eins"], sentences=True, n_best=2)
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
    assert join_sentences(["你好。", "再见。"], ["Hello. ", "Bye."]) == "你好。再见。"
    assert join_sentences(["Hello.", "Bye."], ["你好。", "再见。"]) == "Hello. Bye."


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
