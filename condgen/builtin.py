"""The readers and metrics that come with the core, offered through the same hook as any plugin's."""

from condgen.hookspecs import Offer, hookimpl

_READERS = {
    "csv": ("delimited:CsvReader", "Values separated by commas, semicolons or another delimiter."),
    "tsv": ("delimited:TsvReader", "Values separated by tabs, quoted or not."),
    "json": ("structured:JsonReader", "A JSON array of objects."),
    "jsonl": ("structured:JsonLinesReader", "One JSON object on each line."),
    "parquet": ("structured:ParquetReader", "A Parquet table. Needs the 'parquet' extra."),
}
_METRICS = {
    "bleu": ("translation:Bleu", "sacreBLEU."),
    "chrf": ("translation:Chrf", "chrF, the F-score of character n-grams, by sacrebleu."),
    "bleu_linear": ("translation:LinearBleu", "The textbook BLEU, with a linear brevity penalty."),
    "rouge1": ("rouge:Rouge1", "ROUGE-1: the F-score of words."),
    "rouge2": ("rouge:Rouge2", "ROUGE-2: the F-score of word pairs."),
    "rougeL": ("rouge:RougeL", "ROUGE-L: the F-score of the longest common subsequence."),
    "exact_match": ("metrics:ExactMatch", "The share of outputs that equal a reference."),
    "wer": ("metrics:WordErrorRate", "Word error rate."),
    "cer": ("metrics:CharacterErrorRate", "Character error rate."),
    "perplexity": ("metrics:Perplexity", "The model's perplexity on the references, per token."),
}


@hookimpl
def condgen_components() -> list[Offer]:
    return [
        *(Offer("reader", name, f"condgen.data.readers.{at}", about) for name, (at, about) in _READERS.items()),
        *(Offer("metric", name, f"condgen.evaluation.{at}", about) for name, (at, about) in _METRICS.items()),
    ]
