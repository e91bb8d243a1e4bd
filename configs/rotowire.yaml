# Basketball reports from box scores, on a sample of 90 games of RotoWire (Wiseman et al., 2017).
# The sample shows the format, and is far too small to learn from. For the full set, name its train.json,
# valid.json and test.json here.
data:
  format: rotowire
  train: ${CONDGEN_DATA}/rotowire-sample/shared_task.jsonl.gz
  test: ${CONDGEN_DATA}/rotowire-sample/shared_task_test.jsonl.gz
  max_length: 2000
encoder: table
decoder: {type: lstm, hidden: 256, copy: true, tokenizer: {type: words, split_punctuation: false}}   # the text is tokenized
metrics: [perplexity, {type: bleu, tokenize: none}, invented_numbers]
train: {epochs: 6}
search: {no_repeat_ngram: 6}
