"""The lead over the runner-up, which a search tells at no cost for the confidence."""

import pytest

import condgen
from toy import PAIRS

SOURCES = [source for source, _ in PAIRS[:20]]


def test_lead_is_the_gap_to_the_second_output_that_a_longer_list_shows(model):
    for output in model.generate(SOURCES, n_best=2):
        first, second = output.n_best
        assert first.lead == pytest.approx((first.score - second.score) * (len(first.tokens) + 1))
        assert second.lead < 0 < first.lead
    assert {output.lead for output in model.generate(SOURCES, beam=1)} == {None}


def test_the_graph_tells_the_lead_that_torch_does(model, trained, tmp_path):
    condgen.export(trained, tmp_path / "graph", format="onnx")
    expected, found = ([o.lead for o in m.generate(SOURCES)] for m in (model, condgen.load(tmp_path / "graph")))
    assert any(expected) and found == pytest.approx(expected, abs=1e-3)
