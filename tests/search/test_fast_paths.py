import math
from collections import Counter, defaultdict

import pytest
import torch

import condgen
from condgen.model.lexicon import translation_table
from condgen.nn import Linear
from condgen.nn._cpu.products import WeightCache, has_int8
from toy import PAIRS, tiny_config, untrained

SOURCES = [source for source, _ in PAIRS[:40]]
needs_int8 = pytest.mark.skipif(not has_int8(), reason="int8 products need a processor with VNNI")


@pytest.mark.parametrize(
    ("int8", "least", "most"), [(False, 0, 1e-4), pytest.param(True, 0.001, 0.02, marks=needs_int8)]
)
def test_packed_and_int8_products_equal_the_plain_one_row_by_row(int8, least, most):
    torch.manual_seed(0)
    layer, x = Linear(64, 50), torch.randn(41, 64) * torch.logspace(-2, 1, 41)[:, None]
    with torch.no_grad():
        plain = layer(x)
        with WeightCache(int8=int8).active():
            together, alone = layer(x), torch.cat([layer(row[None]) for row in x])
    torch.testing.assert_close(together, alone)
    errors = (together - plain).norm(dim=1) / (plain - layer.bias).norm(dim=1)
    assert least <= errors.max() < most


@pytest.mark.parametrize("precision", ["fp32", pytest.param("int8", marks=needs_int8)])
def test_outputs_do_not_depend_on_batches_or_cores(model, precision):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        small, large = (model.generate(SOURCES, precision=precision, batch_size=size) for size in (3, 64))
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    assert [output.text for output in small] == [output.text for output in large]
    error = max(abs(output.log_prob - exact) for output, exact in zip(small, model.score(SOURCES, small), strict=True))
    assert error < 1e-4 if precision == "fp32" else 1e-4 < error < 0.05


@needs_int8
def test_int8_is_not_used_on_a_processor_that_lacks_it(model, monkeypatch):
    rounded = model.generate(SOURCES, precision="int8")
    exact = model.generate(SOURCES, precision="fp32")
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: False)
    assert model.generate(SOURCES, precision="int8") == exact != rounded


def test_translation_table_equals_model_1_written_out():
    pairs = [([3, 4, 1], [5, 6, 1]), ([3, 1], [5, 1]), ([4, 4, 7, 1], [6, 8, 8, 1])]
    table = defaultdict(lambda: 1.0)
    for _ in range(5):
        counts = Counter()
        for source, target in pairs:
            for t in target:
                for s in source:
                    counts[s, t] += table[s, t] / sum(table[other, t] for other in source)
        table = {
            (s, t): count / sum(c for (other, _), c in counts.items() if other == s) for (s, t), count in counts.items()
        }
    sources, targets, probs, _ = translation_table(pairs, 9)
    assert dict(zip(zip(sources, targets, strict=True), probs, strict=True)) == pytest.approx(table)


def test_shortlist_renormalizes_over_each_inputs_own_tokens(monkeypatch, tmp_path):
    monkeypatch.setattr("condgen.model.lexicon._FREQUENT", 1)
    model = untrained(tiny_config() | {"lexicon": True})
    search = {"beam": 9, "n_best": 9, "max_length": 1, "details": True}
    (whole,), (short, _) = (
        model.generate(["eins zwei"], **search),
        model.generate(["eins zwei", "vier"], shortlist=1, **search),
    )
    probs = {
        output.text: math.exp(output.details[0].log_prob)
        for output in whole.n_best
        if output.text in ("", "one", "two")
    }
    found = {output.text: math.exp(output.details[0].log_prob) for output in short.n_best}
    assert found == pytest.approx({text: value / sum(probs.values()) for text, value in probs.items()})
    model.save(tmp_path)
    assert condgen.load(tmp_path).task().lexicon.best.equal(model.task().lexicon.best)
