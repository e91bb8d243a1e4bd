import copy
import json

import pytest

import condgen
from condgen.data.tokenizers.words import WordTokenizer
from condgen.registry import registry
from condgen_text.encoder import TextEncoder
from toy import PAIRS, tiny_config

BAG = """
import torch

import condgen

@condgen.register("bag")
class Bag(condgen.Encoder):
    featurizer = condgen.TextFeaturizer

    def __init__(self, options, inputs):
        super().__init__(width=5)
        self.embedding = torch.nn.Embedding(inputs.vocabulary_size, 5)

    def forward(self, batch):
        return condgen.Memory(self.embedding(batch["tokens"]), batch.mask)
"""
OFFER = """
import condgen

@condgen.hookimpl
def condgen_components():
    return [condgen.Offer("metric", "{}", "condgen.evaluation.metrics:ExactMatch", "Another name.")]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def run(name, code):
        (tmp_path / f"{name}.py").write_text(code)
        info = tmp_path / f"{name}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[condgen]\n{name} = {name}\n")
        monkeypatch.syspath_prepend(tmp_path)
        registry.__init__()

    return run


def test_model_with_a_file_plugin_loads_only_when_the_plugin_is_passed(here):
    (here / "bag.py").write_text(BAG)
    condgen.train(tiny_config(steps=2) | {"encoder": "bag", "plugins": ["bag.py"]}, "model", progress=False)
    registry.__init__()
    with pytest.raises(condgen.CondgenError, match=r"needs the encoder 'bag', which came from bag.py.*--plugin"):
        condgen.load("model")
    assert condgen.load("model", plugins=["bag.py"]).score(*zip(PAIRS[0], strict=True))[0] < 0


def test_broken_installed_plugin_leaves_the_others_working(install, cli):
    install("broken_plugin", "raise RuntimeError('no luck')")
    install("good_plugin", OFFER.format("same"))
    assert condgen.compute_metrics(["a"], ["a"], ["same"]) == {"same": 100}
    assert "broken_plugin failed to load: RuntimeError: no luck" in cli("plugins")
    assert "no luck" in json.loads(cli("plugins", "--json"))["failures"]["broken_plugin"]


def test_two_plugins_with_one_name_are_both_named(install):
    install("first_plugin", OFFER.format("twin"))
    install("second_plugin", OFFER.format("twin"))
    with pytest.raises(condgen.CondgenError, match="Both first_plugin and second_plugin"):
        registry.find("metric", "twin")


def test_registering_again_from_one_origin_replaces():
    for value in (1, 2):

        @condgen.register("constant")
        class Constant(condgen.Metric):
            def statistics(self, samples, value=value):
                return [(value, 100)]

    assert condgen.compute_metrics(["a"], ["a"], ["constant"]) == {"constant": 2}


def test_a_users_component_replaces_any_built_in_but_not_another_users(install, here):
    install("installed_plugin", OFFER.format("bleu"))
    assert condgen.compute_metrics(["a b c d e", "f"], ["a b c d e", "g"], ["bleu"]) == {"bleu": 50}
    (here / "mine.py").write_text(OFFER.format("bleu"))
    with pytest.raises(condgen.CondgenError, match=r"Both installed_plugin and .*mine.py"):
        registry.load_plugins(["mine.py"])


def test_decoder_that_defines_only_forward_trains_and_searches(tmp_path):
    import torch

    @condgen.register("bigram")
    class Bigram(condgen.Decoder):
        def __init__(self, options, vocabulary):
            super().__init__(memory_width=4)
            self.embedding = torch.nn.Embedding(vocabulary.size, 4)
            self.output = condgen.nn.OutputLayer(vocabulary, 4)

        def forward(self, memory, tokens):
            return self.output(self.embedding(tokens) + memory.summary[:, None])

    model = condgen.train(tiny_config(steps=3) | {"decoder": "bigram"}, tmp_path, progress=False)
    outputs = model.generate(["eins", "zwei drei"])
    assert model.score(["eins", "zwei drei"], outputs) == pytest.approx([o.log_prob for o in outputs], abs=1e-4)


def test_a_featurizer_that_was_edited_is_the_one_that_runs(here):
    for length in (2, 3):
        (here / "own.py").write_text(
            "import condgen, condgen_text.encoder\n"
            "@condgen.register('own')\n"
            "class Own(condgen_text.encoder.TextEncoder):\n"
            "    class featurizer(condgen.TextFeaturizer):\n"
            f"        def featurize(self, value): return super().featurize('eins ' * {length})\n"
        )
        batch = next(condgen.prepare(tiny_config(encoder={"type": "own"}), plugins=["own.py"]).batches())
        assert set(batch.sources[0].mask.sum(1).tolist()) == {length + 1}


def test_a_built_in_and_its_replacement_neither_open_nor_fine_tune_each_others_models(here):
    def refused(folder, message):
        with pytest.raises(condgen.CondgenError, match=message):
            condgen.load(folder)
        with pytest.raises(condgen.CondgenError, match=message):
            condgen.load_config({"from": folder, "data": config["data"]})

    config = tiny_config()
    condgen.prepare(config).model.save("built_in")
    before = copy.deepcopy(vars(registry))
    theirs = condgen.register("text")(type("Theirs", (TextEncoder,), {"__module__": __name__}))
    condgen.prepare(config).model.save("theirs")
    assert type(condgen.load("theirs").task().encoders[0]) is theirs
    refused("built_in", "needs the built-in encoder 'text'")
    vars(registry).update(before)
    refused("theirs", "needs the encoder 'text', which came from")


def test_a_tokenizer_and_its_replacement_never_open_each_others_models(here):
    condgen.prepare(tiny_config()).model.save("built_in")
    before = copy.deepcopy(vars(registry))
    theirs = condgen.register("words")(type("Theirs", (WordTokenizer,), {"__module__": __name__}))
    condgen.prepare(tiny_config()).model.save("theirs")
    assert type(condgen.load("theirs").task().codec.tokenizer) is theirs
    with pytest.raises(condgen.CondgenError, match="needs the built-in tokenizer 'words'"):
        condgen.load("built_in")
    vars(registry).update(before)
    with pytest.raises(condgen.CondgenError, match="needs the tokenizer 'words', which came from"):
        condgen.load("theirs")


def test_a_run_does_not_resume_with_a_replacement(here):
    condgen.train(tiny_config(steps=1), "run", progress=False)
    condgen.register("text")(type("Theirs", (TextEncoder,), {"__module__": __name__}))
    with pytest.raises(condgen.CondgenError, match="needs the built-in encoder 'text'"):
        condgen.train(tiny_config(steps=2), "run", resume=True, progress=False)
