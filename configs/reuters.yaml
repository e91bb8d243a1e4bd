# A headline from a story's first paragraph, on pairs drawn from Reuters-21578.
data:
  source: lead
  target: headline
  train: ${CONDGEN_DATA}/reuters/train.jsonl.gz
  dev: ${CONDGEN_DATA}/reuters/dev.jsonl.gz
  test: ${CONDGEN_DATA}/reuters/test.jsonl.gz
encoder: text
decoder: {type: lstm, copy: true}   # most words of a headline, and nearly all its names, stand in the lead
metrics: [rouge1, rouge2, rougeL]
search: {no_repeat_ngram: 2}
