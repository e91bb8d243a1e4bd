"""Records as targets: a tokenizer whose outputs always fit a JSON Schema, and a metric of their fields."""

import condgen


@condgen.hookimpl
def condgen_components() -> list[condgen.Offer]:
    return [
        condgen.Offer("tokenizer", "record", "condgen_record.tokenizer:RecordTokenizer", "JSON that fits a schema."),
        condgen.Offer("metric", "field_f1", "condgen_record.metrics:FieldF1", "F1 over the fields of records."),
    ]
