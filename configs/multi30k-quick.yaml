# German to English on Multi30k, in two minutes or so, to a dev BLEU of 41 with a beam of 5.
data:
  train:
    source: ${CONDGEN_DATA}/multi30k/raw/train.de.gz
    target: ${CONDGEN_DATA}/multi30k/raw/train.en.gz
  dev:
    source: ${CONDGEN_DATA}/multi30k/raw/val.de.gz
    target: ${CONDGEN_DATA}/multi30k/raw/val.en.gz
  test:
    source: ${CONDGEN_DATA}/multi30k/raw/test_2016_flickr.de.gz
    target: ${CONDGEN_DATA}/multi30k/raw/test_2016_flickr.en.gz
encoder: {type: text, hidden: 160}                            # in a short run, more steps beat more width
decoder: {type: lstm, hidden: 160, tokenizer: {size: 2600}}   # fewer subwords are learnt sooner, and cost less
metrics: [bleu]
train: {epochs: 3, dropout: 0, validate_every: 5000}          # too short to overfit, so only the end is validated
