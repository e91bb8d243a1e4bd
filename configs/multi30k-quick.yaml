# German to English on Multi30k in a minute, for which training chooses a narrower model.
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
encoder: text
decoder: lstm
train: {minutes: 1}
