import json
import math
import struct
import zlib

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from PIL import Image

import condgen
from condgen_image.encoder import ImageEncoder, ResNet
from condgen_image.metrics import tokenize
from condgen_image.pictures import PictureFeaturizer
from toy import write_lines

COLOURS = ["red", "blue", "green", "yellow"]


def pixels(value):
    return PictureFeaturizer(ImageEncoder.Options(size=16)).featurize(value)["pixels"].astype(int)


@pytest.fixture
def album(here):
    (here / "images").mkdir()
    for colour in COLOURS:
        Image.new("RGB", (40, 30), colour).save(here / f"images/{colour}.png")
    (here / "captions.txt").write_text("".join(f"{c}.png#{n}\ta {c} wall\n" for c in COLOURS for n in range(2)))
    (here / "dev.txt").write_text("red.png\n")
    return {
        "data": {
            "path": "captions.txt",
            "format": "flickr",
            "root": "images",
            "dev": {"only": "dev.txt"},
            "drop_overlap": False,
        },
        "encoder": {"type": "image", "backbone": "cnn", "size": 32, "hidden": 16},
        "decoder": {"type": "lstm", "hidden": 16, "tokenizer": "words"},
        "metrics": ["perplexity"],
        "train": {"steps": 3, "device": "cpu", "precision": "fp32"},
    }


@pytest.fixture(scope="module")
def resnet_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("resnet") / "resnet18.safetensors"
    torch.manual_seed(0)
    safetensors.torch.save_file(torchvision.models.resnet18().state_dict(), path)
    return path


@pytest.mark.parametrize(
    ("mode", "name"),
    [("L", "a.png"), ("P", "a.gif"), ("RGBA", "a.png"), ("CMYK", "a.JPG"), ("RGB", "a.webp"), ("I;16", "a.png")],
)
def test_every_mode_gives_the_picture_that_a_viewer_shows(mode, name, tmp_path):
    grey = Image.new("L", (20, 20), 102)
    picture = Image.fromarray(np.full((20, 20), 102 * 257, np.uint16)) if mode == "I;16" else grey.convert(mode)
    picture.save(tmp_path / name)
    assert np.abs(pixels(tmp_path / name) - 102).max() <= 2


def test_transparency_is_white_and_exif_rotation_is_applied(tmp_path):
    assert (pixels(Image.new("RGBA", (8, 8))) == 255).all()
    upright = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90).save(tmp_path / "a.png", exif=exif)
    assert (pixels(tmp_path / "a.png") == pixels(upright)).all()


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [11_000, 32_000])
def test_huge_picture_is_refused_unread(side, tmp_path):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    with pytest.raises(condgen.CondgenError, match=r"over the limit of [\d,]+ pixels"):
        pixels(tmp_path / "a.png")


def test_model_captions_files_folders_and_pil_images(album, here, cli):
    model = condgen.train(
        album, "model", overrides={"train.steps": 120, "train.dropout": 0, "data.dev": "captions.txt"}, progress=False
    )
    assert model.generate([Image.new("RGB", (9, 9), "blue")])[0].text == "a blue wall"
    assert cli("generate", "model", "images/green.png") == "a green wall\n"
    (here / "images/.DS_Store").write_text("x")
    (here / "images/notes.txt").write_text("x")
    assert cli("generate", "model", "images") == "".join(f"{c}.png\ta {c} wall\n" for c in sorted(COLOURS))


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:50])])
def test_bad_file_is_named_with_its_row_or_skipped_and_counted(album, here, damage, caplog):
    damage(here / "images/blue.png")
    with pytest.raises(condgen.CondgenError, match=r"captions.txt:3: .*blue.png.*skip_unreadable"):
        condgen.check(album)
    assert (
        condgen.check(album, overrides={"data.skip_unreadable": True})["sizes"]["tasks"]["main"]["examples"]["train"]
        == 6
    )
    assert "Skipped 2 training pairs whose file is missing or damaged" in caplog.text


def test_frozen_backbone_runs_once_for_each_picture_and_again_when_it_changes(album, here, resnet_file, monkeypatch):
    seen, forward = [], ResNet.forward
    monkeypatch.setattr(
        ResNet, "forward", lambda self, batch: seen.append(len(batch["pixels"])) or forward(self, batch)
    )
    album["encoder"] |= {"backbone": "resnet18", "weights": resnet_file}
    model = condgen.train(album, "first", progress=False)
    assert sum(seen) == 4
    cached = model.score(["images/red.png"], ["a red wall"])
    Image.new("RGB", (9, 9), "pink").save(here / "images/blue.png")
    condgen.train(album, "second", progress=False)
    assert sum(seen) == 5
    monkeypatch.setenv("CONDGEN_CACHE", str(here / "empty"))
    assert condgen.load("first").score(["images/red.png"], ["a red wall"]) == pytest.approx(cached, abs=1e-3)


def test_backbone_equals_torchvision_and_moves_only_when_finetuned(album, resnet_file):
    key, saved = "layer1.0.conv1.weight", safetensors.torch.load_file(resnet_file)
    for finetune, stage in ((False, "frozen"), (True, "backbone")):
        album["encoder"] |= {"backbone": "resnet18", "weights": resnet_file, "finetune": finetune}
        weights = condgen.train(album, stage, progress=False).network.weights()
        assert torch.equal(weights[f"encoder.main/{stage}.layers.{key}"], saved[key]) != finetune


def test_three_caption_formats_give_the_same_rows(here):
    (here / "token.txt").write_text('a.jpg#0\tA "big", red dog .\n\nb#1.jpg#0\tA cat\n')
    (here / "captions.txt").write_text('image,caption\na.jpg,"A ""big"", red dog ."\nb#1.jpg,A cat\n')
    images = [{"id": 7, "file_name": "a.jpg"}, {"id": 8, "file_name": "b#1.jpg"}]
    notes = [{"image_id": 7, "caption": 'A "big", red dog .\n'}, {"image_id": 8, "caption": "A cat"}]
    (here / "coco.json").write_text(json.dumps({"images": images, "annotations": notes}))
    for name, format in (("token.txt", "flickr"), ("captions.txt", "flickr"), ("coco.json", "coco")):
        rows = [
            (r.fields["image"], r.fields["caption"])
            for r in condgen.read_records(here / name, format, ["image", "caption"])
        ]
        assert rows == [("a.jpg", 'A "big", red dog .'), ("b#1.jpg", "A cat")]


def test_caption_tokenizer():
    tokens = tokenize("A man's dog (wet) can't see the T-shirt, St. Paul.")
    assert " ".join(tokens) == "a man 's dog -lrb- wet -rrb- ca n't see the t-shirt st. paul"


def test_caption_metrics_on_a_worked_example():
    outputs, references = ["a b c d", "e f g h"], [["a b c d"], ["e f x y z w", "q e"]]
    scores = condgen.compute_metrics(outputs, references, ["bleu1", "bleu2", "bleu4"])
    assert scores == pytest.approx(
        {"bleu1": 75, "bleu2": 100 * (6 / 8 * 4 / 6) ** 0.5, "bleu4": 100 * (6 / 8 * 4 / 6 * 2 / 4 * 1 / 2) ** 0.25}
    )
    assert condgen.compute_metrics(outputs, outputs, ["cider", "rougeL_coco"]) == pytest.approx(
        {"cider": 1000, "rougeL_coco": 100}
    )


def test_cider_equals_the_papers_equations_worked_out():
    """Vedantam et al., 2015: CIDEr-D = 10/m Σ_refs exp(−Δlength² / 72) · min(g, r) · r / (|g| |r|), averaged over n."""
    outputs, references = ["a b b", "e", "x y"], [["a b c", "b d"], ["a e"], ["f g"]]
    # Of three images, two have "a" in a reference. Any other n-gram is in one, or counts as if it were.
    a, u = math.log(3 / 2), math.log(3)
    # "a b b" has the unigram vector (a, 2u), whose 2u is clipped to the reference's u.
    against_abc = (a * a + u * u) / (math.hypot(a, 2 * u) * math.hypot(a, u, u)) + 1 / 2  # one of two bigrams
    against_bd = math.exp(-1 / 72) * u * u / (math.hypot(a, 2 * u) * math.hypot(u, u))
    against_ae = math.exp(-1 / 72) * u / math.hypot(a, u)
    by_image = [10 * (against_abc + against_bd) / 2 / 4, 10 * against_ae / 4, 0]
    assert condgen.compute_metrics(outputs, references, ["cider"])["cider"] == pytest.approx(100 * sum(by_image) / 3)


def test_cider_is_the_same_whether_or_not_outputs_share_their_references():
    outputs, references = ["a b", "b c", "e", "a c"], [["a b c"], ["a b c"], ["a e"], ["a b c"]]
    apart = [[text + " " * number for text in texts] for number, texts in enumerate(references)]
    assert condgen.compute_metrics(outputs, references, ["cider"]) == condgen.compute_metrics(outputs, apart, ["cider"])


def test_generate_skips_no_row_and_finds_a_decomposed_name(album, here, cli):
    condgen.prepare(album, overrides={"data.skip_unreadable": True}).model.save("model")
    Image.new("RGB", (8, 8)).save("cafe\u0301.png")
    assert len(cli("generate", "model", write_lines(here / "list.txt", ["cafe\u0301.png"])).splitlines()) == 1
    assert "nope.png" in cli("generate", "model", write_lines(here / "list.txt", ["nope.png"]), status=2)


@pytest.mark.parametrize(("dtype", "value"), [(np.float32, 0.4), (np.int32, 102), (np.uint16, 102 * 257)])
def test_wide_numbers_are_shown_as_grey(dtype, value):
    assert PictureFeaturizer(None).picture(Image.fromarray(np.full((4, 4), value, dtype))).mean() == 102
