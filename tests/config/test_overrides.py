import condgen
from toy import write_lines


def test_a_key_is_set_within_a_split_that_is_only_a_files_name(tmp_path):
    write_lines(tmp_path / "pairs.csv", ["source,target", "eins,one"])
    write_lines(tmp_path / "task.yaml", ["data: {train: pairs.csv}", "encoder: text", "decoder: lstm"])
    config = condgen.load_config(tmp_path / "task.yaml", overrides={"data.train.first": 1, "decoder.hidden": 8})
    (part,) = config.tasks["main"].data.parts
    assert (part.path, part.first, config.decoders["main"].type) == (tmp_path / "pairs.csv", 1, "lstm")
