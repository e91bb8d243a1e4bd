import math

import pytest
import sacrebleu

import condgen
from condgen.config.search import SearchOptions
from condgen.evaluation.scores import make_metrics, sentence_scores
from condgen.inference.reranking import MinimumBayesRisk

OUTPUTS = ["The cat sat on the mat.", "A dog barked at the moon", "it rains"]
FIRST = ["The cat sat on a mat.", "A dog barked at the full moon.", "It is raining."]
SECOND = ["the cat sat on the mat", None, "it rains a lot"]


@pytest.mark.parametrize(
    ("spec", "scorer"),
    [
        ({"type": "bleu"}, sacrebleu.BLEU()),
        ({"type": "bleu", "lowercase": True, "tokenize": "none"}, sacrebleu.BLEU(lowercase=True, tokenize="none")),
        ({"type": "chrf", "word_order": 2}, sacrebleu.CHRF(word_order=2)),
    ],
)
def test_scores_and_signatures_are_sacrebleus_with_a_varying_number_of_references(spec, scorer):
    references = [list(filter(None, pair)) for pair in zip(FIRST, SECOND, strict=True)]
    scores = condgen.compute_metrics(OUTPUTS, references, [spec])
    assert scores[spec["type"]] == pytest.approx(scorer.corpus_score(OUTPUTS, [FIRST, SECOND]).score)
    assert scores.signatures[spec["type"]] == scorer.get_signature().format()


def test_linear_bleu_by_hand():
    score = condgen.compute_metrics(["a b c d x"], ["a b c d e f g"], ["bleu_linear"])["bleu_linear"]
    assert score == pytest.approx(100 * 5 / 7 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)


def test_error_rates_and_exact_match_by_hand():
    scores = condgen.compute_metrics(["a b c", "xy"], ["a x c d", ["no", "xy"]], ["wer", "cer", "exact_match"])
    assert scores == pytest.approx({"wer": 100 * 2 / 5, "cer": 100 * 3 / 9, "exact_match": 50})


def test_perplexity_counts_stop(model):
    sources, targets = ["eins zwei", "drei"], ["one six", "three"]
    expected = math.exp(-sum(model.score(sources, targets)) / 5)
    assert model.evaluate(sources, targets, metrics=["perplexity"]).scores["perplexity"] == pytest.approx(expected)


def test_counts_that_differ_are_an_error():
    with pytest.raises(condgen.CondgenError, match="3 outputs but references for 2"):
        condgen.compute_metrics(OUTPUTS, FIRST[:2])


@pytest.mark.parametrize("text", ["개가 짖었다", "l'été à Noël", "猫が好き", "कुत्ता भौंका"])
def test_rouge_of_identical_text_is_100_in_any_script(text):
    assert set(condgen.compute_metrics([text], [text], ["rouge1", "rouge2", "rougeL"]).values()) == {100}
    assert condgen.compute_metrics([text], ["고양이"], ["rouge1"]) == {"rouge1": 0}


def test_rouge_equals_rouge_score_on_english():
    from rouge_score.rouge_scorer import RougeScorer

    output, references = "U.S. banks' profits rose 4.5% in 1987", ["Bank profit rises", "profits of U.S. banks rose"]
    names = ["rouge1", "rouge2", "rougeL"]
    expected = RougeScorer(names, use_stemmer=True).score_multi(references, output)
    found = condgen.compute_metrics([output], [references], names)
    assert found == pytest.approx({name: 100 * score.fmeasure for name, score in expected.items()})


def test_single_texts_and_blank_references_are_refused():
    with pytest.raises(condgen.CondgenError, match="brackets"):
        condgen.compute_metrics("abc", "abd")
    with pytest.raises(condgen.CondgenError, match="no examples with a reference"):
        condgen.compute_metrics(["a"], [""])
    assert condgen.compute_metrics(["7"], [7], {"type": "exact_match"}) == {"exact_match": 100}


def test_an_example_without_a_reference_is_left_out_and_counted(caplog):
    outputs, references = [*FIRST, "Some more words that nobody asked for."], [*FIRST, " "]
    assert condgen.compute_metrics(outputs, references, ["bleu", "wer"]) == pytest.approx({"bleu": 100, "wer": 0})
    (row,) = condgen.compare({"a": outputs}, references, ["exact_match"], trials=1)
    assert row.score == 100
    assert caplog.text.count("leave out 1 of the examples") == 2


def test_bleu_of_one_sentence_is_sacrebleus_sentence_bleu():
    pairs = [("Open the file", "Open the file"), ("Open it", "Open the file"), ("", "a"), (OUTPUTS[0], FIRST[0])]
    samples = [condgen.Sample(output, (reference,)) for output, reference in pairs]
    bleu, linear = make_metrics(["bleu", "bleu_linear"]).values()
    expected = [sacrebleu.sentence_bleu(output, [reference]).score for output, reference in pairs]
    assert sentence_scores(bleu, samples) == pytest.approx(expected)
    assert sentence_scores(linear, samples)[:3] == [100, 0, 0]


def test_mbr_by_bleu_finds_the_consensus_of_short_outputs():
    texts = ["Shut down", "Open the file", "Open the file", "Open the file"]
    candidates = [condgen.Generation(text, tokens=(), log_prob=0, score=0, finished=True) for text in texts]
    rerank = MinimumBayesRisk(SearchOptions(method="sample", mbr="bleu"))
    best = rerank([condgen.Example("")], [candidates])[0][0]
    assert (best.text, best.score) == ("Open the file", pytest.approx(75))


@pytest.mark.parametrize(
    ("output", "reference"),
    [
        ("Close the door.", "close the door"),
        ("“Don’t—it's 3.5, Al!”", "DON'T IT'S 3.5 AL"),
        ("你好，世界。", "你好世界"),
    ],
)
def test_case_and_punctuation_are_no_errors_against_bare_transcripts(output, reference):
    scores = condgen.compute_metrics([output], [reference], ["wer", "cer"])
    assert scores == {"wer": 0, "cer": 0}
    assert scores.signatures["wer"].endswith("case:lc|punct:no")


@pytest.mark.parametrize("other", ["Stop", "stop!"])
def test_case_and_punctuation_count_if_any_reference_has_them(other):
    scores = condgen.compute_metrics(["Close the door.", other], ["close the door", other], ["wer"])
    assert (scores, scores.signatures) == ({"wer": 50}, {})
