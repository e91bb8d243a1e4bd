import pytest

import condgen
from toy import STORED

HEAD = "data: {path: pairs.csv}\nencoder: text\n"


def load(folder, text, **arguments):
    (folder / "task.yaml").write_text(text, encoding="utf-8")
    return condgen.load_config(folder / "task.yaml", **arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("decoder:\n  type: lstm\n  hiden: 3", r"task.yaml:5: decoder.hiden is not an option of 'lstm'. .*'hidden'"),
        ("decoder: lstm\ntrian: {}", r"task.yaml:4: trian .*'train'"),
        ("decoder: lstm\ntrain:\n  epoch: 1", r"task.yaml:5: train.epoch .*'epochs'"),
        ("decoder: lstm\ndecoder: gru", r"task.yaml:4: decoder is set twice, first at .*:3"),
        ("decoder: lsmt", r"task.yaml:3: .*no decoder 'lsmt'. Did you mean 'lstm'"),
        ("decoder: {type: lstm, tokenizer: {tpye: words}}", r"decoder.tokenizer.tpye .*'type'"),
        ("decoder: {type: lstm, hidden: 10}", "multiple of heads"),
        ("decoder: lstm\ntrain: {epochs: true}", "expected a number"),
        ("decoder: lstm\ntrain: {minutes: nan}", r"task.yaml:4: train.minutes"),
        ("decoder: lstm\nsearch: {beam: 2, n_best: 3}", "Widen the beam"),
        ("decoder: lstm\n\tseed: 1", r"task.yaml:4: not valid YAML"),
        ('decoder: "\\UFFFFFFFF"', r"task.yaml: not valid YAML"),
        ("decoder: ${NO_SUCH_VARIABLE}", r"task.yaml:3: .*NO_SUCH_VARIABLE is not set"),
        ("decoder: &loop [*loop]", "nested more than"),
        ("", "decoder is missing"),
    ],
)
def test_fault_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(condgen.CondgenError, match=message):
        load(tmp_path, HEAD + text)


def test_numbers_are_numbers_and_names_are_text(tmp_path):
    task = "{data: {path: a.csv, source: no, target: 2016}, encoder: text, decoder: lstm}"
    config = load(tmp_path, f"tasks:\n  on: {task}\n  2016: {task}\ntrain: {{learning_rate: 1e-3}}")
    files = config.tasks["on"].data.train
    assert (list(config.tasks), files.source, files.target) == (["on", "2016"], "no", "2016")
    assert config.train.learning_rate == 0.001


def test_a_bracket_may_follow_a_colon_without_a_space(tmp_path):
    config = load(tmp_path, HEAD + "decoder: {type: lstm, tokenizer:{type: words}}\nsearch: {ban:[no]}")
    assert (config.decoders["main"].tokenizer["type"], config.search.ban) == ("words", ["no"])


def test_paths_are_relative_to_the_file_and_read_the_environment(here, monkeypatch):
    monkeypatch.setenv("CORPUS", "corpus")
    (here / "elsewhere").mkdir()
    text = "data:\n  train: ${CORPUS}/a.csv\n  dev: ${UNSET:-other}/b.csv\nencoder: text\ndecoder: lstm"
    data = load(here / "elsewhere", text, overrides={"data.test": "c.csv"}).tasks["main"].data
    assert [data.train.path, data.dev.path] == [here / "elsewhere/corpus/a.csv", here / "elsewhere/other/b.csv"]
    assert data.test.path == here / "c.csv"


@pytest.mark.parametrize("decoder", ["lstm", "{type: lstm}"])
def test_fine_tuning_that_would_keep_nothing_is_refused(tmp_path, decoder):
    start = f"from: '{STORED / 'text'}'\n{HEAD}"
    assert load(tmp_path, start).decoders["main"].origin == STORED / "text"
    with pytest.raises(condgen.CondgenError, match=r"task.yaml:1: from: nothing would be taken"):
        load(tmp_path, f"{start}decoder: {decoder}")


def test_override_reaches_into_a_bare_name_and_a_resolved_config_resolves_to_itself(tmp_path):
    config = load(tmp_path, HEAD + "decoder: gru", overrides={"decoder.hidden": 32})
    assert (config.decoders["main"].type, config.decoders["main"].hidden) == ("gru", 32)
    assert condgen.load_config(config) == config
