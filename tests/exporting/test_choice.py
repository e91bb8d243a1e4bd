"""An int8 graph gets the fastest search that keeps its score."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import condgen
from condgen.config.choice import Choice
from condgen.config.search import SearchOptions
from condgen.exporting import run
from condgen.exporting.choice import Trial, fastest_search
from condgen.inference.onnx_backend import graph_inputs
from toy import PAIRS

EXAMPLES = [condgen.Example(source, (target,)) for source, target in PAIRS[:200]]


@pytest.mark.parametrize(
    ("metric", "rows", "wrong", "chosen"),
    [
        ("exact_match", 1000, lambda beam, margin: 0, (1, None)),
        ("exact_match", 1000, lambda beam, margin: 7 * (beam == 1), (1, None)),
        ("exact_match", 1000, lambda beam, margin: 8 * (beam < 3), (3, 1.5)),
        ("wer", 1000, lambda beam, margin: 100 + (beam < 3), (3, 1.5)),
        ("wer", 1000, lambda beam, margin: 100 + 10 * beam, (1, None)),
        ("exact_match", 1000, lambda beam, margin: 0 if (beam, margin) == (5, None) else 8, (5, None)),
        ("exact_match", 199, lambda beam, margin: 0, (5, None)),
        ("exact_match", 1000, lambda beam, margin: 1000, (5, None)),
    ],
)
def test_the_first_search_within_the_tolerance_is_chosen(metric, rows, wrong, chosen):
    def generate(examples, task, beam=5, margin=None):
        return ["no" if index < wrong(beam, margin) else "yes" for index in range(len(examples))]

    graph = SimpleNamespace(config=SimpleNamespace(search=SearchOptions()), generate=generate)
    search = fastest_search(graph, Trial("main", [condgen.Example("ja", ("yes",))] * rows, Choice(type=metric)))
    assert (search.beam, search.margin) == chosen


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    out = tmp_path_factory.mktemp("chosen") / "model"
    return out, condgen.export(trained, out, format="onnx", precision="int8", inputs=EXAMPLES)


def test_the_choice_is_reported_and_is_the_default_of_the_bare_graph(exported):
    model, rows = condgen.load(exported[0]), exported[1]
    assert [row["search"] for row in rows] == ["beam 5", "beam 1"]
    assert (model.config.search.beam, model.config.search.batch_size) == (1, 128)
    feed = graph_inputs(model.codec(), model.codec().encode(EXAMPLES[:1])) | {"n_best": np.array(2)}
    assert model.backend.session.run(None, feed | {"beam": np.array(2)})[0].shape[:2] == (1, 2)
    with pytest.raises(Exception, match="n_best must be from 1 to beam"):
        model.backend.session.run(None, feed)


def test_a_narrow_search_is_named_where_it_proves_nothing(exported):
    assert "drops the runners-up" in str(condgen.calibrate(exported[0], PAIRS[:30]))
    assert "drops the runners-up" not in str(condgen.calibrate(exported[0], PAIRS[:30], beam=5))


@pytest.mark.parametrize(
    "options",
    [
        {"overrides": {"search.beam": 5}},
        {"overrides": {"search": {"margin": None}}},
        {"overrides": {"search.n_best": 2}},
        {"calibrate_on": PAIRS[:40]},
        {"overrides": {"metrics": ["exact_match"]}},
        {"precision": "fp32"},
    ],
    ids=["beam", "margin", "n_best", "calibrated", "exact_match", "fp32"],
)
def test_a_given_search_and_one_that_confidence_needs_are_kept(options, exported, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_graph", lambda *_: onnx.load(exported[0] / "model.onnx"))  # to save time
    monkeypatch.setattr(run, "_compare", lambda *_: [])
    condgen.export(trained, tmp_path / "out", format="onnx", inputs=EXAMPLES, **{"precision": "int8"} | options)
    search = condgen.load(tmp_path / "out").config.search
    assert (search.beam, search.margin) == (5, None)
