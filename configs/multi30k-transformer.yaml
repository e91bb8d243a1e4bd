# The Transformer from scratch, English to German on lowercased, tokenized Multi30k.
data:
  train:
    source: ${CONDGEN_DATA}/multi30k/tok/train.lc.norm.tok.en.gz
    target: ${CONDGEN_DATA}/multi30k/tok/train.lc.norm.tok.de.gz
  dev:
    source: ${CONDGEN_DATA}/multi30k/tok/val.lc.norm.tok.en.gz
    target: ${CONDGEN_DATA}/multi30k/tok/val.lc.norm.tok.de.gz
  test:
    source: ${CONDGEN_DATA}/multi30k/tok/test_2016_flickr.lc.norm.tok.en.gz
    target: ${CONDGEN_DATA}/multi30k/tok/test_2016_flickr.lc.norm.tok.de.gz
encoder: {type: transformer, tokenizer: {dropout: 0.02}}
decoder: {type: transformer, layers: 2}
metrics: [{type: bleu, tokenize: none}]
train: {epochs: 16, dropout: 0.25, batch_tokens: 2000, validate_every: 1000}
search: {beam: 12, length_penalty: 1.5}
