# English to German on cased Multi30k: the model that back-translates for multi30k-unpaired.yaml.
data:
  train:
    source: ${CONDGEN_DATA}/multi30k/raw/train.en.gz
    target: ${CONDGEN_DATA}/multi30k/raw/train.de.gz
  dev:
    source: ${CONDGEN_DATA}/multi30k/raw/val.en.gz
    target: ${CONDGEN_DATA}/multi30k/raw/val.de.gz
  test:
    source: ${CONDGEN_DATA}/multi30k/raw/test_2016_flickr.en.gz
    target: ${CONDGEN_DATA}/multi30k/raw/test_2016_flickr.de.gz
encoder: text
decoder: {type: lstm, hidden: 256}
train: {epochs: 3}
