import pytest
import torch

import condgen
from toy import PAIRS, same_weights, tiny_config, two_tasks, write_lines

DATA = {"train": PAIRS[10:30], "dev": PAIRS[:10]}


def moved(first, second, part):
    ours, theirs = first.network.weights(), second.network.weights()
    return max((ours[name] - theirs[name]).abs().max().item() for name in ours if name.startswith(part))


def test_fine_tuning_starts_as_the_saved_model(trained, model):
    assert same_weights(condgen.prepare({"from": trained, "data": DATA}).model, model)


def test_modules_may_be_frozen_or_have_their_own_rate(trained, model, here):
    config = {"from": trained, "data": DATA, "train": {"steps": 3, "warmup": 0}}
    usual = condgen.train(config, "usual", progress=False)
    slow = condgen.train(
        config | {"encoder": {"freeze": True}, "decoder": {"learning_rate": 1e-4}}, "slow", progress=False
    )
    assert moved(slow, model, "encoder") == 0 < moved(usual, model, "encoder")
    assert moved(slow, model, "decoder") == pytest.approx(moved(usual, model, "decoder") / 100, rel=0.3)
    assert same_weights(condgen.load("slow"), slow)


def test_a_saved_decoder_can_serve_more_tasks(trained, model):
    config = two_tasks() | {"encoders": {"german": {"from": trained}}, "decoders": {"english": {"from": trained}}}
    started = condgen.prepare(config).model
    for task in ("whole", "first"):
        assert started.score(["eins zwei"], ["one two"], task=task) == pytest.approx(
            model.score(["eins zwei"], ["one two"])
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"decoder": {"hidden": 8}}, r"decoder.hidden is 48 in"),
        ({"decoder": {"from_module": "mian"}}, "Did you mean 'main'"),
        ({"from": "nowhere"}, "is not a model"),
    ],
)
def test_what_cannot_be_taken_over_is_refused(trained, change, message):
    with pytest.raises(condgen.CondgenError, match=message):
        condgen.load_config({"from": trained, "data": DATA} | change)


def test_a_run_never_overwrites_the_model_that_it_starts_from(trained):
    with pytest.raises(condgen.CondgenError, match="starts from"):
        condgen.train({"from": trained, "data": DATA}, trained, overwrite=True)


@pytest.mark.parametrize("head", [[], ["3 2"]])
def test_word_vectors_start_the_embeddings(head, here, caplog):
    write_lines(here / "v.txt", [*head, "eins 0.5 -1 ", "at home 7 7", "", "zwei\t2\t1e-1"])
    task = condgen.prepare(tiny_config(encoder={"vectors": "v.txt", "embedding": 2})).model.task()
    ids = task.codec.sources[""].featurizer.tokenizer.encode("eins zwei")
    torch.testing.assert_close(task.encoders[0].embedding(torch.tensor(ids)), torch.tensor([[0.5, -1], [2, 0.1]]))
    assert "2 of 6 words" in caplog.text
    with pytest.raises(condgen.CondgenError, match="2 numbers, but the embeddings are 16 wide"):
        condgen.check(tiny_config(encoder={"vectors": "v.txt"}))


def test_export_has_no_training_state_and_no_paths(trained, model, here, cli):
    cli("export", trained, "--out", "copy")
    assert not {"checkpoint.safetensors", "log.jsonl"} & {path.name for path in (here / "copy").iterdir()}
    assert str(trained.parent) in (trained / "condgen.json").read_text()
    assert "/" not in (here / "copy/condgen.json").read_text()
    assert same_weights(condgen.load("copy"), model)
    assert "Choose a new folder" in cli("export", trained, "--out", "copy", status=2)


def test_export_leaves_text_alone_and_can_drop_other_models(trained, here):
    rows = [{"/in/x": source, "/out": target} for source, target in PAIRS[:20]]
    search = {"prefix": "/say one", "ban": ["/r/two"], "ensemble": [trained]}
    config = tiny_config(data={"train": rows, "source": "/in/x", "target": "/out"}) | {"search": search}
    condgen.prepare(config).model.save("own")
    condgen.export("own", "copy", overrides={"search.ensemble": None})
    copy = condgen.load("copy").config
    assert (copy.search.prefix, copy.search.ban, copy.search.ensemble) == ("/say one", ["/r/two"], [])
    assert copy.tasks["main"].data.train.source == "/in/x"


def test_fine_tuning_keeps_the_task_settings(here):
    config = tiny_config(decoder={"coverage": True}) | {"losses": {"coverage": 0.1}, "lexicon": True}
    condgen.prepare(config).model.save("base")
    task = condgen.load_config({"from": "base", "data": DATA}).tasks["main"]
    assert (task.losses, task.lexicon) == ({"coverage": 0.1}, True)


def test_one_of_several_sources_can_be_frozen(here):
    data = {"train": [({"a": source, "b": source}, target) for source, target in PAIRS[:20]]}
    condgen.prepare(tiny_config(data=data) | {"encoder": {"sources": {"a": "text", "b": "text"}}}).model.save("base")
    config = condgen.load_config({"from": "base", "data": data, "encoder": {"sources": {"b": {"freeze": True}}}})
    assert [(each.from_module, each.freeze) for each in config.encoders.values()] == [
        ("main-a", False),
        ("main-b", True),
    ]


def test_a_frozen_module_keeps_its_running_statistics():
    task = condgen.prepare(tiny_config(encoder={"freeze": True})).model.task()
    task.encoders[0].statistics, task.decoder.statistics = (
        torch.nn.BatchNorm1d(1, affine=False),
        torch.nn.BatchNorm1d(1),
    )
    task.train()
    assert (task.encoders[0].statistics.training, task.decoder.statistics.training) == (False, True)
