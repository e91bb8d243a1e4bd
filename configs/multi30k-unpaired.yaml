# German to English on Multi30k's 29,000 pairs and 145,000 back-translated English descriptions.
# First train multi30k-reverse.yaml into runs/multi30k-reverse, and export it in int8 to runs/multi30k-reverse-int8.
data:
  train:
    parts:
      - source: ${CONDGEN_DATA}/multi30k/raw/train.de.gz
        target: ${CONDGEN_DATA}/multi30k/raw/train.en.gz
        weight: 3
      - target: ${CONDGEN_DATA}/multi30k/unpaired/train.1.en.gz
        sources_from: &reverse {model: ../runs/multi30k-reverse-int8, beam: 1}
      - target: ${CONDGEN_DATA}/multi30k/unpaired/train.2.en.gz
        sources_from: *reverse
      - target: ${CONDGEN_DATA}/multi30k/unpaired/train.3.en.gz
        sources_from: *reverse
      - target: ${CONDGEN_DATA}/multi30k/unpaired/train.4.en.gz
        sources_from: *reverse
      - target: ${CONDGEN_DATA}/multi30k/unpaired/train.5.en.gz
        sources_from: *reverse
  dev:
    source: ${CONDGEN_DATA}/multi30k/raw/val.de.gz
    target: ${CONDGEN_DATA}/multi30k/raw/val.en.gz
  test:
    source: ${CONDGEN_DATA}/multi30k/raw/test_2016_flickr.de.gz
    target: ${CONDGEN_DATA}/multi30k/raw/test_2016_flickr.en.gz
encoder: {type: text, hidden: 384, embedding: 256, layers: 2}
decoder: {type: lstm, hidden: 384, embedding: 256}
train: {epochs: 2.25, batch_tokens: 2500, dropout: 0.1, validate_every: 5000}
