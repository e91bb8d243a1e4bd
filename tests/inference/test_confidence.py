"""Calibrating a model, the confidence of its outputs, when there is none, and the fallback."""

import json
import pickle
import re
import shutil
from itertools import permutations

import pytest
import torch
from fastapi.testclient import TestClient

import condgen
from condgen.folder import ModelFolder
from condgen.report.charts import reliability
from condgen.serving.app import make_app
from toy import PAIRS, WORDS, tiny_config, write_lines

# The model learnt sentences without a repeated word. It has seen none of these, and gets the repeats wrong.
_REPEATS = [f"{a} {b} {b} {b} {a}" for a in WORDS for b in WORDS if a != b]
_UNSEEN = sorted(set(map(" ".join, permutations(WORDS, 5))) - dict(PAIRS).keys())[::7]
ROWS = PAIRS[:40] + [(source, " ".join(map(WORDS.get, source.split()))) for source in _UNSEEN + _REPEATS]
SOURCES = [source for source, _ in ROWS]
ACCURACY = 0.85


@pytest.fixture(scope="module")
def calibrated(trained, tmp_path_factory):
    folder = shutil.copytree(trained, tmp_path_factory.mktemp("calibrated") / "model")
    rows = write_lines(folder.parent / "rows.tsv", map("\t".join, [("source", "target"), *ROWS, *PAIRS[40:45]]))
    condgen.calibrate(folder, rows, accuracy=ACCURACY)
    return folder


@pytest.fixture
def copy(calibrated, tmp_path):
    return shutil.copytree(calibrated, tmp_path / "model")


@pytest.fixture(scope="module")
def judged(calibrated):
    return condgen.load(calibrated, device="cpu")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A model that has learnt nothing, so that its answers are plainly its own."""
    folder = tmp_path_factory.mktemp("other")
    condgen.prepare(tiny_config()).model.save(folder)
    return folder


def test_calibration_adds_a_confidence_and_changes_no_output(model, judged):
    before, after = model.generate(SOURCES), judged.generate(SOURCES)
    assert {(output.confidence, output.accepted, output.answered_by) for output in before} == {(None, None, None)}
    assert [(o.text, o.log_prob) for o in before] == [(o.text, o.log_prob) for o in after]
    threshold = judged.calibrations["main"].proof.threshold
    assert all(0 <= o.confidence <= 1 and o.accepted is (o.confidence >= threshold) for o in after)
    right = [output.text == target for output, (_, target) in zip(after, ROWS, strict=True) if output.accepted]
    assert 20 < len(right) < len(ROWS) and sum(right) >= ACCURACY * len(right)
    assert pickle.loads(pickle.dumps(judged)).generate(SOURCES) == after


def test_it_says_what_it_promised_and_leaves_out_training_rows(judged):
    calibration = judged.calibrations["main"]
    assert (calibration.rows, calibration.left_out) == (len(ROWS), 5)
    assert "on inputs like rows.tsv, at least 85% of" in str(calibration) and "Left out 5" in str(calibration)


def test_neither_order_nor_repeats_of_the_rows_count(copy, judged):
    again = condgen.calibrate(copy, ROWS[::-1] * 3, accuracy=ACCURACY)
    assert again.proof == judged.calibrations["main"].proof


def test_what_is_not_shown_is_not_promised(copy):
    assert "too few: it would take about" in str(condgen.calibrate(copy, PAIRS[:40]))
    assert "too weak" in str(condgen.calibrate(copy, [(source, "zero") for source in SOURCES]))
    assert {(o.accepted, o.confidence < 0.2) for o in condgen.load(copy).generate(SOURCES)} == {(False, True)}
    with pytest.raises(condgen.CondgenError, match=r"too few rows.* 5 distinct.*Another 60 stand in the.* takes 57"):
        condgen.calibrate(copy, PAIRS[35:100])


def test_rows_that_chose_the_checkpoint_get_a_stricter_test(copy, judged):
    def risk(*bests, data=None):
        write_lines(copy / "log.jsonl", (json.dumps({"event": "validation", "best": best}) for best in bests))
        return condgen.calibrate(copy, data).proof.risk

    assert judged.calibrations["main"].proof.risk == risk(True) == pytest.approx(0.1)
    last, second, first = risk(True, True, True), risk(True, True, False), risk(True, False, False)
    assert last + second + first == pytest.approx(0.1) and last > second > first
    assert first == risk() == risk(True, False, False, data=PAIRS[:20])
    assert "also chose the checkpoint" in str(condgen.load(copy).calibrations["main"])


def test_right_may_be_a_level_of_a_metric(copy):
    nearly = [(source, target + " zero") for source, target in PAIRS[:40]]
    assert condgen.calibrate(copy, nearly, accuracy=0.7).proof.threshold is None
    for right in ("chrf>=20", "wer <= 50"):
        assert condgen.calibrate(copy, nearly, accuracy=0.7, right=right).proof.threshold is not None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"accuracy": 95}, "between 0 and 1"),
        ({"right": "chrf"}, "a metric and a level"),
        ({"right": "chfr>=5"}, "Did you mean 'chrf'"),
        ({"right": "wer>=5"}, 'Write --right "wer<=5"'),
        ({"right": "perplexity<=5"}, "a metric of the output"),
        ({"sentences": True}, "cannot be bound"),
    ],
)
def test_bad_requests_are_refused_and_lose_nothing(copy, judged, arguments, message):
    with pytest.raises(condgen.CondgenError, match=message):
        condgen.calibrate(copy, ROWS, **arguments)
    assert ModelFolder(copy).read_calibrations() == judged.calibrations


def test_it_waits_for_no_other_writer(copy):
    with ModelFolder(copy).locked(), pytest.raises(condgen.CondgenError, match="Another run"):
        condgen.calibrate(copy, ROWS)


def test_blank_and_cut_off_outputs_are_never_accepted(copy):
    short = [pair for pair in PAIRS[:40] if pair[0].count(" ") < 5]
    proof = condgen.calibrate(copy, short, accuracy=0.5, right="chrf>=0", max_length=5).proof
    assert proof.accepted == proof.rows
    whole, blank, cut = condgen.load(copy).generate(["eins zwei", " ", " ".join(WORDS)], max_length=5)
    assert whole.accepted and not cut.finished
    assert {(output.confidence, output.accepted) for output in (blank, cut)} == {(0, False)}


def test_a_paragraph_is_as_sure_as_its_weakest_sentence(judged):
    (output,) = judged.generate([f"{SOURCES[0]}! {SOURCES[-1]}!"])
    assert len(output.pieces) == 2 and output.confidence == min(piece.confidence for piece in output.pieces)


def test_only_common_pairs_of_tokens_are_stored(here):
    secret = [("geheim wort", "one")] * 9  # many rows, but one input
    model = condgen.prepare(tiny_config(data={"train": PAIRS[40:] + secret, "dev": PAIRS[:40]})).model
    pairs = condgen.calibrate(model).pairs
    tokens = model.codec().sources[""].featurizer.tokenizer.tokens
    assert "geheim" in tokens and {tokens[second] for _, second in pairs} == {*WORDS, "</s>"}


@pytest.mark.parametrize(
    ("search", "cause"),
    [
        ({"beam": 2}, "beam=5, and this search has 2"),
        ({"n_best": 2}, "n_best=1"),
        ({"precision": "int8"}, "in fp32, and this search is in int8"),
        ({"rule": lambda scores, _: scores}, "without a rule"),
        ({"sentences": True}, "splitting"),
        ({"prefix": "one"}, "prefix=''"),
        ({"prefix": ["one"]}, "a prefix or phrases of its own"),
    ],
)
def test_under_another_search_there_is_no_confidence_and_a_fallback_says_why(judged, model, search, cause):
    (output,) = judged.generate(["eins zwei"], **search)
    assert (output.confidence, output.accepted) == (None, None)
    with pytest.raises(condgen.CondgenError, match=cause):
        judged.generate(["eins zwei"], fallback=model, **search)


def test_settings_that_change_no_output_keep_it(judged):
    expected = pytest.approx([output.confidence for output in judged.generate(SOURCES[:5])], abs=1e-4)
    assert [
        output.confidence for output in judged.generate(SOURCES[:5], batch_size=1, details=True, beam=5)
    ] == expected


def test_other_weights_have_no_confidence(copy, tmp_path):
    model = condgen.load(copy)
    model.save(tmp_path / "same")
    assert condgen.load(tmp_path / "same").generate(SOURCES[:1]) == model.generate(SOURCES[:1])
    with torch.no_grad():
        next(model.network.parameters()).mul_(1.001)
    model.save(tmp_path / "changed")
    for changed in (model, condgen.load(tmp_path / "changed")):
        assert changed.generate(SOURCES[:1])[0].confidence is None
        with pytest.raises(condgen.CondgenError, match="weights have changed"):
            changed.generate(SOURCES[:1], fallback=copy)


def test_a_damaged_calibration_is_named(copy):
    (copy / "calibration.json").write_text('{"tasks": {"main": 1}}')
    with pytest.raises(condgen.CondgenError, match=r"(?s)calibration\.json is damaged.*Delete it"):
        condgen.load(copy)


def test_training_ends_with_it_under_exact_match_and_further_training_renews_or_drops_it(here, capsys):
    def train(steps, **arguments):
        config = tiny_config(data={"train": PAIRS[40:110], "dev": PAIRS[:25]}, steps=steps)
        model = condgen.train(config | {"metrics": ["exact_match"]}, "run", **arguments)
        assert condgen.load("run").calibrations == model.calibrations
        return model

    model = train(2)
    assert "Nothing is promised" in capsys.readouterr().err and model.generate(["eins"])[0].accepted is False
    first = condgen.calibrate(model, accuracy=0.8)
    renewed = train(4, resume=True)
    assert renewed.calibrations["main"].accuracy == first.accuracy and renewed.generate(["eins"])[0].accepted is False
    assert not train(6, resume=True, calibrate=False).calibrations
    assert train(6, resume=True).calibrations and not train(2, overwrite=True, calibrate=False).calibrations


def test_a_copy_keeps_the_calibration_without_its_path(calibrated, judged, tmp_path):
    condgen.export(calibrated, tmp_path / "copy")
    assert condgen.load(tmp_path / "copy").generate(SOURCES) == judged.generate(SOURCES)
    assert json.loads((tmp_path / "copy" / "calibration.json").read_text())["tasks"]["main"]["path"] is None


def test_a_graph_is_calibrated_anew_and_can_hand_over(calibrated, judged, tmp_path):
    condgen.export(calibrated, tmp_path / "graph", format="onnx")
    graph = condgen.load(tmp_path / "graph")
    ours, theirs = graph.calibrations["main"], judged.calibrations["main"]
    assert (ours.accuracy, ours.rows, ours.left_out, ours.path) == (ACCURACY, theirs.rows, 5, None)
    assert ours.setup.weights != theirs.setup.weights and ours.pairs == theirs.pairs
    expected = pytest.approx([output.confidence for output in judged.generate(SOURCES)], abs=1e-3)
    assert [output.confidence for output in graph.generate(SOURCES)] == expected
    assert graph.generate(SOURCES[:1], beam=2)[0].confidence is None
    for first, second in ((graph, calibrated), (judged, tmp_path / "graph")):
        assert {output.answered_by for output in first.generate(SOURCES, fallback=second)} == {"model", "fallback"}
    assert "out of reach" in str(again := condgen.calibrate(graph, ROWS, accuracy=0.7)) and again.pairs == ours.pairs


def test_the_fallback_answers_what_is_not_accepted_in_one_batch_and_in_order(judged, other, monkeypatch):
    second, calls, inputs = condgen.load(other), [], SOURCES[::2] + SOURCES[1::2]
    ours, theirs, generate = judged.generate(inputs), second.generate(inputs), second.generate
    monkeypatch.setattr(second, "generate", lambda rows, **options: calls.append(rows) or generate(rows, **options))
    found = judged.generate(inputs, fallback=second)
    assert [[example.source for example in call] for call in calls] == [
        [source for source, output in zip(inputs, ours, strict=True) if not output.accepted]
    ]
    for output, first, answer in zip(found, ours, theirs, strict=True):
        assert (output.text, output.answered_by) == (
            (first.text, "model") if first.accepted else (answer.text, "fallback")
        )
        assert (output.confidence, output.accepted) == (first.confidence, first.accepted)
    streamed = [output.text for chunk in judged.stream([inputs[:30], inputs[30:]], fallback=other) for output in chunk]
    assert streamed == [output.text for output in found]
    assert judged.score(inputs, found) == pytest.approx(judged.score(inputs, [output.text for output in found]))


def test_evaluation_scores_each_part_and_the_whole(judged, other):
    sources, targets = zip(*ROWS, strict=True)
    alone = judged.evaluate(sources, targets, metrics=["exact_match"])
    both = judged.evaluate(sources, targets, metrics=["exact_match"], fallback=other)
    ours, theirs = both.parts["model"], both.parts["fallback"]
    assert ours == alone.parts["accepted"] and theirs.share == alone.parts["not accepted"].share > 0
    assert ours.share + theirs.share == pytest.approx(100) and theirs.scores == {"exact_match": 0}
    assert both.scores["exact_match"] == pytest.approx(ours.share * ours.scores["exact_match"] / 100)


def test_a_fallback_needs_a_calibration_and_is_never_named_by_a_folder(model, calibrated, other):
    with pytest.raises(condgen.CondgenError, match=r"it is not calibrated\. Run 'condgen calibrate'"):
        model.generate([], fallback=other)
    with pytest.raises(condgen.CondgenError, match="fallback"):
        condgen.load(calibrated, overrides={"search.fallback": str(other)})


def test_the_commands_calibrate_hand_over_and_show_the_parts(cli, copy, trained, other, here):
    rows = write_lines(here / "mine.jsonl", (json.dumps({"source": source, "target": text}) for source, text in ROWS))
    assert "on inputs like mine.jsonl, at least 85% of" in cli("calibrate", copy, rows, "--accuracy", ACCURACY)
    assert "The 20 rows of dev do not prove 95%" in cli("calibrate", shutil.copytree(copy, here / "second"))
    assert json.loads(cli("generate", trained, rows, "--json").splitlines()[0])["confidence"] is None
    found = list(map(json.loads, cli("generate", copy, rows, "--json", "--fallback", other).splitlines()))
    assert {(row["accepted"], row["answered_by"]) for row in found} == {(True, "model"), (False, "fallback")}
    share = 100 * sum(not row["accepted"] for row in found) / len(found)
    assert re.search(rf"fallback +{share:.1f}% ", cli("evaluate", copy, rows, "--fallback", other))
    scores = json.loads(cli("evaluate", copy, rows, "--json", "--output", "cases.json"))
    assert scores["main"]["parts"]["not accepted"]["share"] == pytest.approx(share)
    cases = json.loads((here / "cases.json").read_text())
    assert [case["accepted"] for case in cases] == [row["accepted"] for row in found]
    assert "beam=5" in cli("generate", copy, rows, "--fallback", other, "--beam", 2, status=2)
    assert "is not a model" in cli("generate", copy, rows, "--fallback", "nowhere", status=2)
    assert "not calibrated" in cli("serve", trained, "--port", 0, "--fallback", other, status=2)


def test_the_server_hands_over_and_no_client_names_the_fallback(judged, other):
    expected, inputs = judged.generate(SOURCES[-60:], fallback=other), SOURCES[-60:]
    with TestClient(make_app(judged, fallback=other)) as client:
        found = client.post("/generate", json={"inputs": inputs}).json()["outputs"]
        assert [(row["text"], row["accepted"], row["answered_by"]) for row in found] == [
            (output.text, output.accepted, output.answered_by) for output in expected
        ]
        for changes in ({"search": {"beam": 2}}, {"search": {"fallback": str(other)}}, {"fallback": str(other)}):
            assert client.post("/generate", json={"inputs": inputs} | changes).status_code == 422


def test_the_report_has_both_diagrams_only_where_there_is_a_confidence(judged, tmp_path):
    def report(**search):
        condgen.write_report(judged, tmp_path / "report.html", shown=0, **search)
        return (tmp_path / "report.html").read_text(encoding="utf-8")

    assert {"reliability", "coverage"} <= set(re.findall(r'<figure class="(\w+)"', report()))
    assert "have no confidence" in (stale := report(beam=2)) and "Reliability" not in stale


def test_the_diagrams_hold_what_can_be_counted_by_hand():
    found = reliability([0.25, 1.0, 0.9, 0.25], [False, True, False, True], accepted=2, accuracy=0.95)
    assert found.bins == [(0.25, 0.5, 2), (0.95, 0.5, 2)] and found.error == pytest.approx((0.25 + 0.45) / 2)
    assert (found.curve[0], found.accepted, found.curve[-1]) == ((0.25, 1), (0.5, 0.5), (1, 0.5))


def test_variants_of_one_input_count_once_and_rows_without_a_reference_are_told(trained):
    model, rows = condgen.load(trained), [pair for pair in PAIRS[:40] if len(pair[0]) > 20]
    model.folder = None
    with pytest.raises(condgen.CondgenError, match="too few rows"):
        condgen.calibrate(model, [(s.replace(" ", " " * n), t) for s, t in rows[:10] for n in range(1, 9)])
    calibration = condgen.calibrate(model, [*PAIRS[:40], ("sechs", "")], accuracy=0.5)
    assert "Left out 1 rows without a reference" in str(calibration)
    assert calibration.proof.threshold > 0.01  # so that even a model which is always right turns strange inputs away
