"""Eole, in an environment of its own, with the best settings that were found for it on Multi30k."""

import copy
import gzip
import json
import re
import sys
from pathlib import Path
from typing import Any

import sacrebleu
import sentencepiece

from processes import run

SPLITS = {"train": "train", "val": "val", "test": "test_2016_flickr"}
BEST: dict[str, Any] = {
    "model": {
        "architecture": "custom", "hidden_size": 256, "layers": 1, "input_feed": 0, "share_decoder_embeddings": True,
        "embeddings": {"word_vec_size": 256, "position_encoding_type": None, "normalize": False},
        "encoder": {"encoder_type": "brnn", "rnn_type": "LSTM"},
        "decoder": {"decoder_type": "rnn", "rnn_type": "LSTM", "global_attention": "mlp"},
    },
    "training": {
        "model_path": "best", "num_workers": 0,
        "batch_type": "tokens", "batch_size": 1100, "normalization": "tokens", "bucket_size": 29000,
        "optim": "adam", "learning_rate": 0.005, "adam_beta2": 0.98, "decay_method": "cosine", "warmup_steps": 50,
        "train_steps": 2250, "save_checkpoint_steps": 2250, "valid_steps": 100000,
        "dropout": [0.2], "label_smoothing": 0.1, "max_grad_norm": 1.0,
        "param_init_method": "uniform", "param_init": 0.1,
    },
}  # fmt: skip


class Eole:
    def __init__(self, raw: Path, work: Path, precision: str) -> None:
        self.raw, self.work, self.precision, self.program = raw, work, precision, work / "env/bin/eole"
        work.mkdir(parents=True, exist_ok=True)
        if not self.program.exists():
            run(sys.executable, "-m", "venv", work / "env")
            run(work / "env/bin/pip", "install", "eole==0.6.4", "aiohttp")
        if not (work / "vocab.en").exists():
            self._split_into_subwords()
            run(self.program, "build_vocab", "-config", self._config(BEST, 1), "-n_sample", -1, folder=work)

    def train(self, seed: int) -> dict[str, float]:
        """The whole process, on files that are already in subwords."""
        done = run(self.program, "train", "-config", self._config(BEST, seed), folder=self.work)
        scores = {"dev": self.decode("val")["bleu"], "test": self.decode("test")["bleu"]}
        return {"seconds": done.seconds, "megabytes": done.megabytes, **scores}

    def reference_speed(self, steps: int) -> float:
        """Target tokens a second on the reference model, in the second of two stretches of `steps`."""
        settings = copy.deepcopy(BEST) | {"report_every": steps}
        settings["model"] |= {"hidden_size": 512, "input_feed": 1, "share_decoder_embeddings": False}
        settings["model"]["decoder"]["global_attention"] = "general"
        settings["training"] |= {"model_path": "reference", "train_steps": 2 * steps, "learning_rate": 0.001}
        done = run(self.program, "train", "-config", self._config(settings, 1), folder=self.work)
        return float(re.findall(r"/ *(\d+) tok/s", done.output + done.log)[-1])

    def decode(self, split: str) -> dict[str, float]:
        """The whole process, on a file that is already in subwords. BLEU is on the lines that have a reference."""
        search = "-beam_size 5 -batch_size 64 -batch_type sents -length_penalty avg -max_length 100"
        given = ["-model_path", "best", "-src", f"{split}.de", "-output", "out", "-compute_dtype", self.precision]
        done = run(self.program, "predict", *given, *search.split(), folder=self.work)
        lines = (self.work / "out").read_text(encoding="utf-8").splitlines()
        outputs = [line.replace(" ", "").replace("▁", " ").strip() for line in lines]
        return {"speed": len(lines) / done.seconds, "bleu": self.bleu(outputs, split), "megabytes": done.megabytes}

    def bleu(self, outputs: list[str], split: str) -> float:
        references = self.lines("test" if split == "many" else split, "en")
        return sacrebleu.corpus_bleu(outputs[: len(references)], [references]).score

    def lines(self, split: str, language: str) -> list[str]:
        """The split "many" is test and dev in turns, for 20,000 lines."""
        if split == "many":
            return ((self.lines("test", language) + self.lines("val", language)) * 10)[:20_000]
        return gzip.decompress((self.raw / f"{SPLITS[split]}.{language}.gz").read_bytes()).decode().split("\n")[:-1]

    def _split_into_subwords(self) -> None:
        for language in ("de", "en"):
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(self.lines("train", language)),
                model_prefix=str(self.work / language),
                model_type="bpe",
                vocab_size=4000,
                character_coverage=1.0,
                minloglevel=2,
            )
            pieces = sentencepiece.SentencePieceProcessor(model_file=str(self.work / f"{language}.model"))
            for split in (*SPLITS, "many"):
                text = "".join(
                    " ".join(line) + "\n" for line in pieces.encode(self.lines(split, language), out_type=str)
                )
                (self.work / f"{split}.{language}").write_text(text, encoding="utf-8")

    def _config(self, settings: dict[str, Any], seed: int) -> Path:
        data = {
            name: {"path_src": f"{split}.de", "path_tgt": f"{split}.en"}
            for name, split in (("corpus_1", "train"), ("valid", "val"))
        }
        files = {
            "save_data": "vocab",
            "src_vocab": "vocab.de",
            "tgt_vocab": "vocab.en",
            "overwrite": True,
            "data": data,
        }
        training = settings["training"] | {"compute_dtype": self.precision, "use_amp": self.precision == "bf16"}
        config = {"seed": seed, "report_every": 250} | files | settings | {"training": training}
        (self.work / "config.yaml").write_text(json.dumps(config))
        return self.work / "config.yaml"
