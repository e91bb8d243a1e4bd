"""What the graph refuses in any runtime, and what `--format web` refuses. None of it needs Node."""

import re
from pathlib import Path

import numpy as np
import pytest

import condgen
from condgen.data.examples import Example
from condgen.inference.onnx_backend import graph_inputs
from toy import STORED, tiny_config, untrained


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    """The session of a model that copies and writes records, and a feed that is right."""
    out = tmp_path_factory.mktemp("contract") / "graph"
    config = tiny_config(
        data={"train": [("eins zwei", {"a": "eins"}), ("drei vier", {"a": "vier"})], "dev": [("zwei", {"a": "zwei"})]},
        encoder={"tokenizer": "subwords"},
        decoder={"tokenizer": "record", "copy": True},
    )
    condgen.prepare(config).model.save(out.with_name("model"))
    condgen.export(out.with_name("model"), out, format="onnx", inputs=["eins"], overrides={"search.max_length": 4})
    model = condgen.load(out)
    items = model.codec().encode([Example("eins zwei drei"), Example("vier")])
    return model.backend.session, graph_inputs(model.codec(), items)


@pytest.mark.parametrize(
    ("name", "wrong", "rule"),
    [
        ("beam", 0, "beam must be from 1|n_best must"),
        ("n_best", 6, "n_best must be from 1 to beam"),
        ("max_length", [3, 0], "max_length must be from 1"),
        ("min_length", 1, "must be 0 for a model that writes records"),
        ("margin", np.float32("nan"), "margin must be from 0"),
        ("length_penalty", np.float32(-1), "length_penalty must be from 0"),
        ("source.tokens", lambda ids: np.where(ids == 1, 5, ids), "must end in STOP"),
        ("source.tokens.mask", np.ones_like, "must be true where|must end in STOP"),
        ("source.copy.positions", np.zeros_like, "not be all 0"),
        ("source.copy.positions", lambda positions: positions + 3, "must lie within|out of|Out of"),
        ("source.copy.positions", lambda positions: positions[:, ::-1], "must never fall|must lie within"),
        ("source.copy.tokens", lambda ids: np.maximum(ids, 5), "must end in 0|must never fall"),
        ("spans.boundaries", np.zeros_like, "begin with 1 and end with 2"),
    ],
)
def test_a_wrong_input_is_an_error_that_names_its_rule(graph, name, wrong, rule):
    session, feed = graph
    with pytest.raises(Exception, match=rule):
        session.run(None, feed | {name: np.array(wrong(feed[name]) if callable(wrong) else wrong)})


def test_settings_are_inputs_that_python_may_leave_out(graph):
    session, feed = graph
    assert not session.get_overridable_initializers()  # which some runtimes ignore
    assert [session.run(None, feed | given)[1].shape for given in ({}, {"n_best": np.array(3)})] == [(2, 1), (2, 3)]


def test_the_manuals_example_feeds_a_model_that_copies_without_condgen(here, capsys):
    config = tiny_config(encoder={"tokenizer": "subwords"}, decoder={"tokenizer": "subwords", "copy": True})
    (model := untrained(config)).network.float()
    model.save("model")
    condgen.export("model", "runs/onnx", format="onnx", inputs=["eins"], overrides={"search.max_length": 6})
    manual = (Path(__file__).parents[2] / "docs/export.md").read_text(encoding="utf-8")
    (example,) = (code for code in re.findall(r"```python\n(.*?)```", manual, re.S) if "onnxruntime" in code)
    example = example.replace("Ein Hund bellt.", "eins").replace("Zwei Kinder spielen im Schnee.", "zwei ærø fünf")
    exec(example, names := {})
    outputs = condgen.load("runs/onnx").generate(names["texts"], beam=4)
    assert capsys.readouterr().out == "".join(f"{output.text}\n" for output in outputs)
    assert names["log_probs"][:, 0] == pytest.approx([output.log_prob for output in outputs])
    assert "condgen" not in example


def test_the_format_web_refuses_by_name_what_javascript_cannot_feed(here, cli):
    class Shouting(condgen.TextFeaturizer):
        pass

    from condgen_text.encoder import TextEncoder

    condgen.register("shouting")(type("Encoder", (TextEncoder,), {"featurizer": Shouting, "__module__": __name__}))
    condgen.prepare(tiny_config(encoder={"type": "shouting"})).model.save("model")
    for model, name in (("model", "Shouting"), (STORED / "image", "PictureFeaturizer")):
        error = cli("export", model, "--out", "out", "--format", "web", status=2)
        assert f"featurizer {name} does not run in JavaScript" in error
    assert not Path("out").exists()
