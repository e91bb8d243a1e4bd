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
