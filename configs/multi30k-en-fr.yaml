# English to French on lowercased, tokenized Multi30k, as WMT17 scored it. For the best quality, not the least time.
data:
  train:
    source: ${CONDGEN_DATA}/multi30k/tok/train.lc.norm.tok.en.gz
    target: ${CONDGEN_DATA}/multi30k/tok/train.lc.norm.tok.fr.gz
  dev:
    source: ${CONDGEN_DATA}/multi30k/tok/val.lc.norm.tok.en.gz
    target: ${CONDGEN_DATA}/multi30k/tok/val.lc.norm.tok.fr.gz
  test:
    source: ${CONDGEN_DATA}/multi30k/tok/test_2016_flickr.lc.norm.tok.en.gz
    target: ${CONDGEN_DATA}/multi30k/tok/test_2016_flickr.lc.norm.tok.fr.gz
encoder: {type: text, tokenizer: {dropout: 0.02}}
decoder: lstm
metrics: [{type: bleu, tokenize: none}]
train: {epochs: 12, learning_rate: 0.01, batch_tokens: 1500, validate_every: 1500}
search: {beam: 12}
