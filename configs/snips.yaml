# The intent and slots of a request to a voice assistant: SNIPS (Coucke et al., 2018).
data:
  source: text
  target: command
  train: ${CONDGEN_DATA}/snips/train.jsonl.gz
  dev: ${CONDGEN_DATA}/snips/dev.jsonl.gz
  test: ${CONDGEN_DATA}/snips/test.jsonl.gz
encoder: text
decoder: {type: lstm, copy: true, tokenizer: record}   # the schema is inferred
metrics: [exact_match, field_f1]
