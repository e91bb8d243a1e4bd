"""The picture encoder, readers for caption corpora, and the captioning metrics."""

import condgen

_OFFERS: list[tuple[condgen.Kind, str, str, str]] = [
    ("encoder", "image", "encoder:ImageEncoder", "A pretrained ResNet, or a small CNN trained from scratch."),
    ("featurizer", "image", "pictures:PictureFeaturizer", "A picture to a square of pixels."),
    ("reader", "coco", "readers:CocoReader", "COCO's captions JSON."),
    ("reader", "flickr", "readers:FlickrReader", "Flickr8k's token file, or its captions.txt."),
    ("reader", "karpathy", "readers:KarpathyReader", "Karpathy's dataset_*.json, with its splits."),
    *(("metric", f"bleu{n}", f"metrics:Bleu{n}", f"BLEU-{n} by the captioning convention.") for n in range(1, 5)),
    ("metric", "cider", "metrics:Cider", "CIDEr-D, the consensus with the references."),
    ("metric", "rougeL_coco", "metrics:CocoRouge", "ROUGE-L by the captioning convention."),
]


@condgen.hookimpl
def condgen_components() -> list[condgen.Offer]:
    return [condgen.Offer(kind, name, f"{__name__}.{place}", summary) for kind, name, place, summary in _OFFERS]
