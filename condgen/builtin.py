"""The components that come with the core, offered through the same hook as any plugin's."""

from condgen.hookspecs import Kind, Offer, hookimpl

_READERS = {
    "lines": ("lines:LinesReader", "An example on each line."),
    "csv": ("delimited:CsvReader", "Values separated by commas, semicolons or another delimiter."),
    "tsv": ("delimited:TsvReader", "Values separated by tabs, quoted or not."),
    "json": ("structured:JsonReader", "A JSON array of objects."),
    "jsonl": ("structured:JsonLinesReader", "One JSON object on each line."),
    "chat": ("logs:ChatReader", "An LLM's logs, as OpenAI's chat messages."),
    "snapshot": ("snapshot:SnapshotReader", "The rows that 'condgen update' keeps in a model's folder."),
    "parquet": ("structured:ParquetReader", "A Parquet table. Needs the 'parquet' extra."),
    "xlsx": ("sheets:XlsxReader", "An Excel sheet, with its cells as they are shown."),
    "tmx": ("units:TmxReader", "A translation memory."),
    "xliff": ("units:XliffReader", "XLIFF 1.2 or 2."),
    "po": ("units:PoReader", "A gettext catalogue."),
    "sgml": ("lines:WmtReader", "WMT's test sets, as .sgm or XML."),
}
_FEATURIZERS = {
    "text": ("TextFeaturizer", "Text to token ids."),
    "array": ("ArrayFeaturizer", "Arrays of numbers, standardized."),
}
_TOKENIZERS = {
    "subwords": ("subwords:SubwordTokenizer", "Lossless byte-pair subwords."),
    "words": ("words:WordTokenizer", "Words, with punctuation split off."),
    "chars": ("words:CharacterTokenizer", "Characters."),
}
_OPTIMIZERS = {
    "muon": ("MuonWithAdamW", "Muon for new matrices, and AdamW for embeddings, vectors and pretrained weights."),
    "adamw": ("AdamW", "Adam with decoupled weight decay."),
    "sgd": ("Sgd", "Plain stochastic gradient descent."),
}
_OBJECTIVES = {
    "cross_entropy": ("CrossEntropy", "Maximum likelihood, with label smoothing."),
    "risk": ("Risk", "A metric's expected score on the model's own samples."),
}
_METRICS = {
    "bleu": ("translation:Bleu", "sacreBLEU."),
    "chrf": ("translation:Chrf", "chrF, the F-score of character n-grams, by sacrebleu."),
    "bleu_linear": ("translation:LinearBleu", "The textbook BLEU, with a linear brevity penalty."),
    "rouge1": ("rouge:Rouge1", "ROUGE-1: the F-score of words."),
    "rouge2": ("rouge:Rouge2", "ROUGE-2: the F-score of word pairs."),
    "rougeL": ("rouge:RougeL", "ROUGE-L: the F-score of the longest common subsequence."),
    "rougeLsum": ("rouge:RougeLsum", "ROUGE-L over the sentences of a summary."),
    "exact_match": ("metrics:ExactMatch", "The share of outputs that equal a reference."),
    "wer": ("metrics:WordErrorRate", "Word error rate."),
    "cer": ("metrics:CharacterErrorRate", "Character error rate."),
    "perplexity": ("metrics:Perplexity", "The model's perplexity on the references, per token."),
}


@hookimpl
def condgen_components() -> list[Offer]:
    kinds: list[tuple[Kind, str, dict[str, tuple[str, str]]]] = [
        ("reader", "condgen.data.readers.", _READERS),
        ("featurizer", "condgen.data.featurizers:", _FEATURIZERS),
        ("tokenizer", "condgen.data.tokenizers.", _TOKENIZERS),
        ("optimizer", "condgen.training.optimizers:", _OPTIMIZERS),
        ("objective", "condgen.training.objectives:", _OBJECTIVES),
        ("metric", "condgen.evaluation.", _METRICS),
    ]
    return [Offer(kind, name, home + at, about) for kind, home, offers in kinds for name, (at, about) in offers.items()]
